"""Reads a text file of bounded size."""

from __future__ import annotations

import codecs
import os

from tidemill.model.errors import InputError
from tidemill.model.resources import MIB, describe_bytes

MAX_TEXT_BYTES = 64 * MIB
_SAMPLE_BYTES = 512
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or plain text",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"{\\rtf": "rich text. Save it as plain text",
}
_END_OF_FILE_MARK = "\x1a"  # left by some Windows tools

FilePath = str | os.PathLike[str]


def error_at(source: FilePath, line: int | None, message: str) -> InputError:
    place = f"{os.fspath(source)}, line {line}" if line else os.fspath(source)
    return InputError(f"{place}: {message}")


def read_text(path: FilePath, max_bytes: int = MAX_TEXT_BYTES, *, unicode_only: bool = False) -> str:
    """The file's text, with every line ending as a newline. A pipe works too.

    What is not Unicode is read as Windows-1252, which garbles other code pages. So text that a job will get
    is read with `unicode_only`.
    """
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            data = b"" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {os.fspath(path)}: {error.strerror}. Check the path.") from None
    except ValueError:
        raise InputError(f"{os.fspath(path)!r} is not a valid path.") from None
    if too_large or len(data) > max_bytes:
        limit = describe_bytes(max_bytes)
        raise error_at(path, None, f"the file is larger than the limit of {limit}. Split it, or shorten it.")
    return decode(data, path, unicode_only=unicode_only)


def decode(data: bytes, source: FilePath, *, unicode_only: bool = False) -> str:
    for signature, what in _NOT_TEXT.items():
        if data.startswith(signature):
            raise error_at(source, None, f"the file is {what}.")
    text = _decode(data, source, unicode_only)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined with cat have a mark at the start of each part.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix(_END_OF_FILE_MARK)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise error_at(source, line, "there is a NUL byte, so this is not a text file. Save it as UTF-8.")
    return _without_fence(text)


def _without_fence(text: str) -> str:
    """Blanks the ``` lines around text that was copied from a Markdown page, keeping the line numbers."""
    if not text.startswith("```"):
        return text
    inner = text.partition("\n")[2].rstrip()
    return "\n" + inner.removesuffix("```") if inner.endswith("\n```") else text


def _decode(data: bytes, source: FilePath, unicode_only: bool) -> str:
    encoding = _evident_encoding(data)
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # With UTF-8 text before the bad byte, reading all of it as Windows-1252 would garble that text.
        is_mixed = not data[: error.start].isascii()
    if encoding or is_mixed:
        expected = (encoding or "utf-8").upper()
        raise error_at(
            source, line, f"the file begins as {expected}, but this line is not. Save it as UTF-8."
        )
    if unicode_only:
        raise error_at(
            source,
            line,
            "the encoding is not UTF-8, and the file does not say which it is. "
            'Save it as UTF-8 (in Excel, as "CSV UTF-8").',
        )
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        raise error_at(source, line, "this is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.") from None


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Mostly-ASCII text in UTF-16 has a zero in every other byte.
    even, odd = data[0:_SAMPLE_BYTES:2], data[1:_SAMPLE_BYTES:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0):
        return "utf-16-be"
    return None

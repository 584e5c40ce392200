"""Reads a text file of bounded size."""

from __future__ import annotations

import codecs
import enum
import logging
import os
import re

from tidemill.common.formatting import describe_bytes
from tidemill.model.errors import InputError
from tidemill.model.resources import MIB

MAX_TEXT_BYTES = 64 * MIB
_SAMPLE_BYTES = 512
_SHOWN_CHARS = 100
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

# Whole words beyond ASCII, as Cyrillic, Greek and East Asian code pages have and Western languages do not.
_OTHER_ALPHABET = re.compile(rb"[\xa1-\xff]{3}|(?<![A-Za-z])([\x80-\xff]{3}|[\xc0-\xff]{2}(?![A-Za-z]))")

FilePath = str | os.PathLike[str]

_log = logging.getLogger(__name__)


class CodePage(enum.Enum):
    """What to do with a file that is not Unicode. Reading it as Windows-1252 garbles other code pages."""

    READ = enum.auto()
    WARN = enum.auto()  # for text that a job will get; other alphabets are refused
    REFUSE = enum.auto()


def error_at(source: FilePath, line: int | None, message: str) -> InputError:
    place = f"{os.fspath(source)}, line {line}" if line else os.fspath(source)
    return InputError(f"{place}: {message}")


def read_text(path: FilePath, max_bytes: int = MAX_TEXT_BYTES, *, code_page: CodePage = CodePage.READ) -> str:
    """The file's text, with every line ending as a newline. A pipe works too."""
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
    return decode(data, path, code_page=code_page)


def decode(data: bytes, source: FilePath, *, code_page: CodePage = CodePage.READ) -> str:
    for signature, what in _NOT_TEXT.items():
        if data.startswith(signature):
            raise error_at(source, None, f"the file is {what}.")
    text = _decode(data, source, code_page)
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


def _decode(data: bytes, source: FilePath, code_page: CodePage) -> str:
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
    if code_page is CodePage.REFUSE or (code_page is CodePage.WARN and _OTHER_ALPHABET.search(data)):
        raise error_at(
            source,
            line,
            "the encoding is not UTF-8, and the file does not say which it is. "
            'Save it as UTF-8 (in Excel, as "CSV UTF-8").',
        )
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        raise error_at(source, line, "this is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.") from None
    if code_page is CodePage.WARN:
        _log.warning(
            "%s was read in the encoding Windows-1252. If line %d is not %r, save it as UTF-8.",
            source,
            line,
            text.split("\n")[line - 1].strip()[:_SHOWN_CHARS],
        )
    return text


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

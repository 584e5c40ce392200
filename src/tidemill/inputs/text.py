"""Reads a text file of bounded size."""

from __future__ import annotations

import enum
import functools
import os
import re

from tidemill.common import notices
from tidemill.common.formatting import describe_bytes
from tidemill.inputs.encodings import UNMARKED, WINDOWS_1252, encoding_of
from tidemill.model.errors import InputError
from tidemill.model.resources import MIB

MAX_TEXT_BYTES = 64 * MIB
_SHOWN_CHARS = 100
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


class CodePage(enum.Enum):
    """What to do with a file that is not Unicode. Reading it as Windows-1252 garbles other code pages."""

    READ = enum.auto()  # with a warning that quotes nothing, since the file may hold secrets
    WARN = enum.auto()  # for text that a job will get: the warning quotes it, and other alphabets are refused
    REFUSE = enum.auto()


def error_at(source: FilePath, line: int | None, message: str) -> InputError:
    place = f"{os.fspath(source)}, line {line}" if line else os.fspath(source)
    return InputError(f"{place}: {message}")


def read_text(path: FilePath, max_bytes: int = MAX_TEXT_BYTES, *, code_page: CodePage = CodePage.READ) -> str:
    """The file's text, with every line ending as a newline."""
    return decode(read_bytes(path, max_bytes), path, code_page=code_page)


def read_bytes(path: FilePath, max_bytes: int) -> bytes:
    """A pipe works too."""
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
    return data


def decode(data: bytes, source: FilePath, *, code_page: CodePage = CodePage.READ) -> str:
    for signature, what in _NOT_TEXT.items():
        if data.startswith(signature):
            raise error_at(source, None, f"the file is {what}.")
    encoding = encoding_of(data.removesuffix(b"\n" + _END_OF_FILE_MARK.encode()))
    if encoding in UNMARKED and b"\0" not in data[: len(data.partition(b"\n")[0]) + 2]:
        raise error_at(
            source, None, "UTF-16 was appended to it, as by PowerShell's >>. Save it all as UTF-8."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise error_at(source, line, "this is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.") from None
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined with cat have a mark at the start of each part.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix(_END_OF_FILE_MARK)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise error_at(source, line, "there is a NUL byte, so this is not a text file. Save it as UTF-8.")
    if encoding == WINDOWS_1252 and not text.isascii():
        _check_code_page(data, source, code_page)
    return _without_fence(text)


def _without_fence(text: str) -> str:
    """Blanks the ``` lines around text that was copied from a Markdown page, keeping the line numbers."""
    if not text.startswith("```"):
        return text
    inner = text.partition("\n")[2].rstrip()
    return "\n" + inner.removesuffix("```") if inner.endswith("\n```") else text


def decode_leniently(data: bytes) -> str:
    """For files that other tools read as bytes. It never fails, and tries no code page."""
    encoding = encoding_of(data, needs_mark=True)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return data.decode(encoding, errors).lstrip("\ufeff")


def _check_code_page(data: bytes, source: FilePath, code_page: CodePage) -> None:
    """Windows-1252 makes letters of almost any bytes, so a file that it would garble must be caught here."""
    as_utf8 = data.decode(errors="replace").partition("\ufffd")[0]
    line = as_utf8.count("\n") + 1
    if not as_utf8.isascii():
        raise error_at(source, line, "the file begins as UTF-8, but this line is not. Save it as UTF-8.")
    if code_page is CodePage.REFUSE or (code_page is CodePage.WARN and _OTHER_ALPHABET.search(data)):
        cure = 'Save it as UTF-8 (in Excel, as "CSV UTF-8").'
        raise error_at(
            source, line, f"the encoding is not UTF-8, and the file does not say which it is. {cure}"
        )
    doubt = "has the wrong letters"
    if code_page is CodePage.WARN:
        text = data.split(b"\n", line)[line - 1].decode(WINDOWS_1252)
        doubt = f"is not {text.strip()[:_SHOWN_CHARS]!r}"
    _warn_once(f"{source} was read in the encoding Windows-1252. If line {line} {doubt}, save it as UTF-8.")


@functools.lru_cache(maxsize=100)
def _warn_once(message: str) -> None:
    notices.announce(message)

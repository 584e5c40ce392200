import codecs
import gzip
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidemill.common.caches import CACHE_FOLDER
from tidemill.inputs.encodings import encoding_of
from tidemill.inputs.numbers import NumberError, parse_number
from tidemill.inputs.text import decode, decode_leniently, read_text
from tidemill.model.errors import InputError

TEXT = "name: café €\nsize: 2\n"
# Declarations of an encoding, escape sequences and the signatures of binary formats.
MISLEADING = [
    *("# coding: cp1252\n", "<meta charset=utf-16>", '<?xml encoding="cp1252"?>', "\n", "a,b\n", "é"),
    *("\x1b$B", "\x1b[0m", "~{", "+AGE-", "BM", "MZ", "ID3", "OTTO", "RIFF"),
]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"],
)
def test_every_usual_encoding_and_line_ending_gives_the_same_text(encoding, newline):
    assert decode(TEXT.replace("\n", newline).encode(encoding), "f") == TEXT


def test_a_letter_of_windows_1252_is_found_however_late_it_comes():
    text = "a,1\n" * 200_000 + "é\n"
    assert decode(text.encode("cp1252"), "f") == text


@pytest.mark.parametrize("text", ["p\n5\u00d75\n", "p\n½\n", "½,½\n" * 100])
def test_windows_1252_is_read_though_it_resembles_no_language(text):
    assert decode(text.encode("cp1252"), "f") == text


def test_a_short_file_with_the_end_mark_of_windows_is_not_taken_for_binary():
    assert decode(b"name\r\ncaf\xe9\r\n\x1a", "f") == "name\ncafé\n"


def test_windows_1252_is_reported_once_and_without_the_line_that_may_be_a_secret(caplog, tmp_path):
    for _ in range(2):
        decode("a: 1\ntoken: sécret\n".encode("cp1252"), tmp_path)
    cure = "If line 2 has the wrong letters, save it as UTF-8."
    assert caplog.messages == [f"{tmp_path} was read in the encoding Windows-1252. {cure}"]


@pytest.mark.parametrize(
    "text", ["", "a", "a,b\n\x1b[0m,2\n", "GIF89a\n", "# coding: cp1252\né\n", "x \ufffd é\n"]
)
def test_utf_8_is_never_taken_for_something_else(text):
    assert decode(text.encode(), "f") == text


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(
    st.lists(
        st.sampled_from(MISLEADING)
        | st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6),
        max_size=8,
    )
)
def test_any_utf_8_is_read_as_utf_8(parts):
    text = "".join(parts)
    data = text.encode()
    assert data.decode(encoding_of(data)).lstrip("\ufeff") == text.lstrip("\ufeff")


def test_chardet_is_loaded_only_for_content_that_is_new(tmp_path):
    def loads_chardet(text):
        code = f"import sys, tidemill.inputs.text as t; t.decode({text.encode()}, 'f')"
        code += "; print('chardet' in sys.modules)"
        env = {**os.environ, "TIDEMILL_HOME": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", code], env=env) == b"True\n"

    (tmp_path / CACHE_FOLDER).mkdir()
    assert [loads_chardet(text) for text in ("é", "é", "è")] == [True, False, True]


def test_reading_makes_nothing_in_an_unused_home(tmp_path, monkeypatch):
    (home := tmp_path / "unused").mkdir()
    monkeypatch.setenv("TIDEMILL_HOME", str(home))
    assert decode(b"a", "f") == "a"
    assert not list(home.iterdir())


def test_lenient_decoding_keeps_utf_8_beside_bytes_of_another_encoding():
    assert decode_leniently(b"# caf\xe9\n" + "données/\n".encode()) == "# caf\udce9\ndonnées/\n"


@pytest.mark.parametrize("appended", ["utf-16", "utf-16-le"])
def test_utf_16_that_powershell_appended_does_not_garble_the_lines_above(appended):
    data = b"*.log\n.env\r\n" + "data/\r\nweights/\r\n".encode(appended)
    assert decode_leniently(data).startswith("*.log\n.env\r\n")
    with pytest.raises(InputError, match=r"UTF-16 was appended|line 3: there is a NUL"):
        decode(data, "f")


def test_a_markdown_fence_is_dropped_and_lines_keep_their_numbers():
    assert decode(b"```yaml\na: 1\n```\n", "f") == "\na: 1\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PK\x03\x04rest", "Save it as CSV"),
        (gzip.compress(b"a,b", mtime=0), "gunzip"),
        (b"one\ntwo and \0 more", "line 2: there is a NUL"),
        ("é\n".encode() + "é\n".encode("cp1252"), "line 2: the file begins as UTF-8"),
        (codecs.BOM_UTF16_LE + b"a\0b", "not UTF-8, UTF-16 or Windows-1252"),
        (codecs.BOM_UTF8 + b"one\ncaf\xe9\n", "line 2: the file begins as UTF-8"),
        (b"a\x81", "not UTF-8, UTF-16 or Windows-1252"),
    ],
)
def test_what_is_not_text_is_refused_with_the_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        decode(data, "f")


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read_text(tmp_path / "huge")


def test_an_endless_stream_is_refused():
    with pytest.raises(InputError, match="limit of 1 KiB"):
        read_text("/dev/zero", 1024)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(InputError, match="Is a directory"):
        read_text(tmp_path)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[
            ("0,5", 0.5),
            ("0,125", 0.125),
            ("1.125", 1.125),
            ("1e-3", 0.001),
            ("1,5E+03", 1500),
            (" $2.50", 2.5),
        ],
        *[("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1.234.567", 1234567), ("1\u202f234,5", 1234.5)],
        *[("\u22122", -2), ("\uff10\uff0e\uff15", 0.5)],
    ],
)
def test_numbers_as_people_write_them(text, number):
    assert parse_number(text) == number


@pytest.mark.parametrize("text", ["nan", "inf", "1e999", "", "1,2,3", "12,34.5", "two", "9" * 400, "1,500"])
def test_what_is_no_certain_finite_number_is_refused(text):
    with pytest.raises(NumberError):
        parse_number(text)

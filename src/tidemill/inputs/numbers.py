"""Reads numbers with a decimal point or a decimal comma, and never guesses between them."""

from __future__ import annotations

import math
import re

from tidemill.inputs.names import shown

MAX_NUMBER_CHARS = 64
_FULL_WIDTH = {0xFF01 + offset: 0x21 + offset for offset in range(94)}
_OTHER_MARK = {".": ",", ",": "."}
_GROUPING_SPACE = re.compile(r"(?<=\d)[ '\u2019\u00a0\u2009\u202f](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


class NumberError(ValueError):
    """Its message names the value and the cure, but not the place."""


def decimal_mark(text: str) -> str | None:
    """The decimal mark that this number proves, if it proves one: 1,5 does, and 1,500 does not."""
    text = _bare(text).replace("\u2212", "-")
    if ("." not in text and "," not in text) or _AMBIGUOUS.fullmatch(text):
        return None
    last = "." if text.rfind(".") > text.rfind(",") else ","
    return last if text.count(last) == 1 else _OTHER_MARK[last]


def parse_number(text: str, usual_mark: str | None = None, *, trust_point: bool = True) -> float:
    """A finite number. `usual_mark` is its neighbours' decimal mark, which decides 1,500 and 1.500."""
    digits = _GROUPING_SPACE.sub("", _bare(text)).replace("\u2212", "-")
    if "." in digits or "," in digits:
        mark = decimal_mark(text) or usual_mark or ("." if trust_point and "." in digits else None)
        if mark is None:
            whole, _, fraction = digits.replace(",", ".").partition(".")
            raise NumberError(
                f"{shown(text)} is ambiguous: its mark may group thousands or begin decimals. "
                f"Write {whole}{fraction} or {whole}.{fraction}0."
            )
        if _GROUPED[mark].fullmatch(digits):
            digits = digits.replace(_OTHER_MARK[mark], "")
        digits = digits.replace(mark, ".")
    try:
        number = float(digits) if len(digits) <= MAX_NUMBER_CHARS else math.nan
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise NumberError(f"{shown(text)} is not a finite number. Write one such as 4 or 0.5.")
    return number


def _bare(text: str) -> str:
    """Without spaces around it, a dollar sign, or the wide characters of East Asian keyboards."""
    if not text.isascii():
        text = text.translate(_FULL_WIDTH)
    return text.strip().removeprefix("$").removesuffix("$").strip()

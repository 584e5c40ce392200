"""Keeps passwords, keys and tokens out of what an import prints."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

REDACTED = "REDACTED"
MIN_KNOWN_CHARS = 4  # a shorter value would be found by chance in ordinary words
MAX_KNOWN = 200
_SENSITIVE = (
    r"(?:passw(?:or)?d|passphrase|secret|token(?!i[sz])|credential|api[_-]?key"
    r"|(?<![a-z])(?:pass|pwd|pw|key|auth|pat|dsn)(?![a-z]))"
)
_SECRET_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|token|(api|access|secret|credentials)[_-]?key(_id)?|(?<![a-z])pass)$",
    re.I,
)
# A quoted or bare word that is no variable, path or flag.
_VALUE = r"""(?P<value>\\?"(?!\$)[^"\n]+"|'(?!\$)[^'\n]+'|(?![$~-]|\.?/[a-z]+/)[^\s"';&|]+)"""
_PATTERNS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(?P<value>-----BEGIN [A-Z ]{0,30}PRIVATE KEY[\s\S]*?(?:-----END [A-Z ]{0,40}-----|\Z))",
        r"://(?!git@)(?!(?:[^\s/:@]{0,200}:)?\$)(?P<value>[^\s/'\"]{1,500})@",
        r"hooks\.slack\.com/(?P<value>[^\s'\"]+)",
        r"[?&](?:sig|signature|x-amz-signature)=(?P<value>[^\s&'\"]+)",
        r"\b(?:bearer|authorization: {0,3}(?:basic|token)) {1,3}" + _VALUE,
        _SENSITIVE + r"""[\w.-]{0,40}\\?["']?(?:[ \t]{0,9}=[ \t]{0,9}|:[ \t]{1,9}|:(?=\\?["']))""" + _VALUE,
        r"(?:--|\bset[ \t]{1,9})[\w.-]{0,40}?" + _SENSITIVE + r"(?!-stdin)[\w.-]{0,40}[ \t]{1,9}" + _VALUE,
        r"\b(?:password|wandb login(?: --relogin)?)[ \t]{1,9}" + _VALUE,
        r"\b(?:login|sshpass|mysql\w{0,9})\b[^\n;&|]{0,200}? -p ?" + _VALUE,
        r"\b(?:curl|wget)\b[^\n;&|]{0,200}? (?:-u|--user)[ =]" + _VALUE,
        r"\becho (?:-n )?"
        + _VALUE
        + r" ?(?:\|[^\n;&]{0,200}(?:login|passw)|>>? ?\S{0,200}"
        + _SENSITIVE
        + ")",
        r"\b(?P<value>(?-i:A[KS]IA[0-9A-Z]{12,}|(?:gh[pousr]_|github_pat_|glpat-|hf_|xox[abprs]-|sk-)[\w-]{16,}))",
        r"(?<![/@:#\w])(?<!checkout )(?<!--hard )(?P<value>[0-9a-f]{32,})\b",
    )
]
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{20,}")
_RANDOM_SWITCHES = 0.4  # of neighbouring characters, the share that differ in kind

# A script is copied into a config only when it is made of these, as no pattern finds every secret.
_HARMLESS_PROGRAMS = re.compile(
    r"(\.|\[|apt|apt-get|cd|chmod|chown|command|conda|cp|curl|dnf|dpkg|echo|exit|false|git|ldconfig|ln|ls"
    r"|make|mamba|micromamba|mkdir|mount|mv|nvidia-smi|pip3?|poetry|ray|rm|set|sleep|source|stat|systemctl"
    r"|tar|test|touch|true|ulimit|uv|wget|which|yum"
    r"|python[0-9.]* -m (pip|venv)|aws s3 (cp|sync)|docker pull|(ba)?sh( [\w./~-]+\.sh( -\w)*)?$)(\s|$)"
)
_HARMLESS_SETTING = re.compile(r"(export +)?(\w*(PATH|HOME|DIR|THREADS|DEVICES|FRONTEND)=\S*|\w+=[01])( +|$)")
_WRITES_TEXT = re.compile(
    r"\becho\b(?! ['\"]?export \w*PATH=)[^\n;&]{0,1000}[|>]|<<|\bcurl\b[^\n]{0,1000} (-[Hdb]|--header|--data)"
)


class Secrets:
    """Knows the secrets that one file states outright, so that they are also found where they recur."""

    def __init__(self, data: object) -> None:
        known = {value.strip() for value in _stated(data) if len(value.strip()) >= MIN_KNOWN_CHARS}
        self._known = sorted(known, key=len, reverse=True)[:MAX_KNOWN]

    def without_known(self, text: str) -> str:
        for value in self._known:
            text = text.replace(value, REDACTED)
        return text

    def redact(self, text: str) -> str:
        for pattern in _PATTERNS:
            text = pattern.sub(_blank_value, text)
        text = self.without_known(text)
        return _LONG_WORD.sub(lambda word: REDACTED if _looks_random(word[0]) else word[0], text)

    def found_in(self, value: object) -> bool:
        if isinstance(value, Mapping):
            return any(is_secret_name(key) or self.found_in(item) for key, item in value.items())
        if isinstance(value, list):
            return any(map(self.found_in, value))
        return isinstance(value, str) and self.redact(value) != value

    def is_plain_script(self, script: str) -> bool:
        """Whether it only does everyday installing, and nothing in it looks like a secret."""
        if self.found_in(script) or _WRITES_TEXT.search(script) or re.search(_SENSITIVE, script, re.I):
            return False
        code = re.sub(r"(?m)^[ \t]*#.*|[0-9]?>&[0-9]|&>|\\\n", " ", script)
        return all(_is_harmless(command) for command in re.split(r"[\n;&|()`]", code))


def is_secret_name(key: str) -> bool:
    return bool(_SECRET_NAME.search(key))


def _stated(data: object) -> Iterator[str]:
    entries: Iterable[tuple[str, object]] = ()
    if isinstance(data, Mapping):
        entries = data.items()
    elif isinstance(data, list):
        entries = (("", item) for item in data)
    for key, value in entries:
        if isinstance(value, str) and is_secret_name(key) and value.lower() not in ("null", "true", "false"):
            yield value
        yield from _stated(value)


def _blank_value(match: re.Match[str]) -> str:
    start, end = (place - match.start() for place in match.span("value"))
    quotes = re.match(r"""\\?["']|""", match["value"])
    quote = quotes[0] if quotes else ""
    return f"{match[0][:start]}{quote}{REDACTED}{quote}{match[0][end:]}"


def _looks_random(word: str) -> bool:
    kinds = ["A" if c.isupper() else "a" if c.islower() else "0" for c in word if c.isalnum()]
    switches = sum(left != right for left, right in pairwise(kinds))
    return {"A", "a"} <= set(kinds) and switches > _RANDOM_SWITCHES * len(word)


def _is_harmless(command: str) -> bool:
    command = re.sub(r"^sudo( +-\w+)* +", "", command.strip())
    while setting := _HARMLESS_SETTING.match(command):
        command = command[setting.end() :]
    return not command or bool(_HARMLESS_PROGRAMS.match(command))

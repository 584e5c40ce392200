"""Keeps passwords, keys and tokens out of what an import prints."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

REDACTED = "REDACTED"
MIN_KNOWN_CHARS = 4  # a shorter value would be found by chance in ordinary words
MAX_KNOWN = 200
_SENSITIVE = (
    r"(?:passw(?:or)?d|passphrase|secret|token(?!i[sz])|credential|(?:api|auth)[_-]?key"
    r"|(?<![a-z])(?:(?:db|pg|admin|root|ssh(?=pass=))?pass|pwd|pw|key|auth|pat|dsn)(?![a-z]))"
)
_SECRET_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|token|(api|access|secret|credentials)[_-]?key(_id)?|(?<![a-z])pass)$",
    re.I,
)
# A quoted or bare word that is no variable or flag.
_VALUE = (
    r"""(?P<value>\\?"(?!\$)[^"\n]+"|'(?!\$(?-i:[A-Z({_]|[a-z_]+'))[^'\n]+'"""
    r"""|(?![$~]|(?<!=)-)[^\s"';&|]+)"""
)
_PATTERNS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(?P<value>-----BEGIN [A-Z ]{0,30}PRIVATE KEY[\s\S]*?(?:-----END [A-Z ]{0,40}-----|\Z))",
        r"://[\w.-]{1,99}:(?![\d$])(?P<value>[^\s'\"@/]{0,99}(?:/|@(?=[^\s./]{0,99}[/@]))[^\s'\"@]{0,99})"
        r"@[a-z][\w-]{0,63}\.[a-z]",  # a password with a raw / or @
        r"://(?!git@)(?!(?:[^\s/:@]{0,200}:)?\$)(?P<value>[^\s/'\"]{1,500})@",
        r"(?:hooks\.slack\.com|discord(?:app)?\.com/api/webhooks)/(?P<value>[^\s'\"]+)",
        r"[?&](?:sig|signature|x-amz-signature)=(?P<value>[^\s&'\"]+)",
        r"\b(?:bearer|authorization: {0,3}(?:basic|token)) {1,3}" + _VALUE,
        _SENSITIVE
        + r"""[\w.-]{0,40}\\?["']?\]?(?:[ \t]{0,9}=[ \t]{0,9}|:[ \t]{1,9}|:(?=\\?["']))"""
        + _VALUE,
        r"\$\{\w{0,40}?" + _SENSITIVE + r"\w{0,40}:?[-=](?P<value>[^\s}]+)\}",
        r"(?: -H|--header)[ =]?[\"'][\w-]{0,40}?" + _SENSITIVE + ":" + _VALUE,
        r"(?:--|\b(?:set|config(?: --\w+)?)[ \t]{1,9})[\w.-]{0,40}?"
        + _SENSITIVE
        + r"(?!-stdin)[\w.-]{0,40}[ \t]{1,9}"
        + _VALUE,
        r"(?:\blogin[ \t]{1,9}\S{1,99}\s{1,9}password"
        r"|(?m:^)[ \t]{0,9}password|\bwandb login(?: --host \S{1,200}| --\S{1,200}){0,4})[ \t]{1,9}" + _VALUE,
        r"\bpassword[ \t]{1,9}(?=[^\s\d]{0,99}\d)" + _VALUE,
        r"(?<!-)\b(?:login|sshpass|mysql\w{0,9})(?= )[^\n;&|]{0,200}? -p ?" + _VALUE,
        r"(?:\bredis-cli\b[^\n;&|]{0,200}? -a |\b(?:un)?zip\b[^\n;&|]{0,200}? (?-i:-P) |\bpass:(?=\S)"
        r"|\bhttp-basic\.\S{1,99} \S{1,99} |\bmc (?:alias set|config host add)(?: \S{1,200}){3} )" + _VALUE,
        r"\b(?:curl|wget)\b[^\n;&|]{0,200}? (?:-u|--user)[ =]" + _VALUE,
        r"\becho (?:-n )?"
        + _VALUE
        + r" ?(?:\|[^\n;&]{0,200}(?:login|passw|sudo (?-i:-S))|>>? ?\S{0,200}"
        + _SENSITIVE
        + ")",
        r"\b(?P<value>(?-i:A[KS]IA[0-9A-Z]{12,}|(?:gh[pousr]_|github_pat_|glpat-|hf_|xox[abprs]-|sk-)[\w-]{16,}))",
    )
]
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{20,}(?P<extension>\.[a-z][a-z0-9]{1,10}\b)?")
_RANDOM_SWITCHES = 0.4  # of neighbouring characters, the share that differ in kind

# What the patterns above also match, and is no secret. First by the name that it is given,
_HARMLESS_NAME = re.compile(
    r"([_.-](file|path|dir|name|url|uri|arn|mode|type|sock|helper|server|region|length|size|ttl|timeout)"
    r"|[_-](seconds|minutes|days)|(sort|partition|primary|cache)[_-]key|(pad|bos|eos|unk|mask)[_-]token"
    r"|nopasswd|tokens[_-]per[_-]\w+|secret[_-]id|(max|num|new)[_-]tokens|recv-keys?)\\?[\"']?[ \t=:]*$",
    re.I,
)
# then by its value: a switch, a placeholder, a file, or the password that Ray once gave every cluster.
_HARMLESS_VALUE = re.compile(
    r"true|false|yes|no|on|off|none|null|[\dyn]"
    r"|=\d.*|\d+(\.[\d*]+)+"  # a package's version, as in keyring==24.0
    r"|(os\.environ|os\.getenv|sys\.argv|open|input|getpass)[\[(.].*"  # Python that reads it from elsewhere
    r"|<[\w -]*>?|\{\{.*|`.*|\\?\$((?-i:[A-Z({_]).*|[a-z_]+([/:].*)?|\d)|your[_-].*|x{3,}|\*+|redacted"
    r"|[~.]?/[a-z_.][\w./-]*|(file|s3)://.*"
    r"|[\w./-]+/[\w-]+\.[a-z]{2,7}|[\w.-]+\.(pem|pub|key|gpg|asc|json|txt|ya?ml|env|csv|tar|gz|zip)"
    r"|5241590000000000",
    re.I,
)
# A line that has one of these explains a long, random word: it is a checksum, a commit or a public key.
_PUBLIC_DIGEST = re.compile(
    r"\b(git|gpg|apt-key|keyserver|gdown|drive\.google|ssh-(rsa|ed25519)|ecdsa-sha2)\b"
    r"|sha\d|shasum|md5|checksum|commit|fingerprint|(?<![a-z])(sha|rev|revision|hash|ref)(?![a-z])"
    r"|(run|job|task|experiment|model|dataset)[_-]id",
    re.I,
)
_DIGEST = re.compile(r"(?<![/@:#\w-])[0-9a-f]{32,}\b", re.I)
_BASE64 = re.compile(r"(?=.*[A-Z])(?=.*[a-z])[A-Za-z0-9+/]{30,}=*")  # it may begin like a path
# By itself, "key" mostly names an object, a tag or a field. Those are words and paths.
_KEY_ALONE = re.compile(r"(?<!\w)(?<!\w-)(?-i:[Kk]ey)[ =:]+$")
_WORD_OR_PATH = re.compile(r"[A-Za-z_]{1,15}([,)].*)?|[a-z_][\w-]{0,19}([/.][\w-]{1,19})+")
_USER_NAME = re.compile(r"[A-Za-z._-]{1,19}")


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
        return "".join(map(_without_random_words, re.split(r"(\n|;|&&)", text)))

    def found_in(self, value: object) -> bool:
        if isinstance(value, Mapping):
            return any(is_secret_name(key) or self.found_in(item) for key, item in value.items())
        if isinstance(value, list):
            return any(map(self.found_in, value))
        return isinstance(value, str) and self.redact(value) != value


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
        elif isinstance(value, str):
            # A plain word may recur by chance, as where the password is also the user's name.
            yield from (found for found in _secrets_in(value) if not found.isalpha())
        yield from _stated(value)


def _secrets_in(text: str) -> Iterator[str]:
    matches = (match for pattern in _PATTERNS for match in pattern.finditer(text))
    return (match["value"].strip("\\\"'") for match in matches if not _is_harmless(match))


def _is_harmless(match: re.Match[str]) -> bool:
    before, value = match.string[match.start() : match.start("value")], match["value"].strip("\"'")
    if _BASE64.fullmatch(value):
        return False
    if before == "://":
        return bool(
            _USER_NAME.fullmatch(value) or _HARMLESS_VALUE.fullmatch(value.rstrip(":").split(":")[-1])
        )
    name = match.string[max(0, match.start() - 40) : match.start("value")]
    if _KEY_ALONE.search(name) and _WORD_OR_PATH.fullmatch(value):
        return True
    return bool(_HARMLESS_VALUE.fullmatch(value) or (before and _HARMLESS_NAME.search(name)))


def _without_random_words(command: str) -> str:
    if _PUBLIC_DIGEST.search(command):
        return command
    command = _DIGEST.sub(REDACTED, command)
    return _LONG_WORD.sub(
        lambda word: REDACTED if not word["extension"] and _looks_random(word[0]) else word[0], command
    )


def _blank_value(match: re.Match[str]) -> str:
    if _is_harmless(match):
        return match[0]
    start, end = (place - match.start() for place in match.span("value"))
    quotes = re.match(r"""\\?["']|""", match["value"])
    quote = quotes[0] if quotes else ""
    return f"{match[0][:start]}{quote}{REDACTED}{quote}{match[0][end:]}"


def _looks_random(word: str) -> bool:
    kinds = ["A" if c.isupper() else "a" if c.islower() else "0" for c in word if c.isalnum()]
    switches = sum(left != right for left, right in pairwise(kinds))
    return {"A", "a"} <= set(kinds) and switches > _RANDOM_SWITCHES * len(word)

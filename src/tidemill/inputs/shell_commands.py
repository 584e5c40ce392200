"""Knows which commands hand their arguments, or their input, to a shell to be run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, takewhile

SHELLS = frozenset({"sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "fish", "csh", "tcsh"})
# These run a command that stands further on among their arguments.
_WRAPPERS = frozenset(
    {"sudo", "doas", "env", "exec", "command", "time", "timeout", "nice", "nohup", "setsid", "stdbuf"}
    | {"xargs", "busybox", "srun", "mpirun", "docker", "podman", "apptainer", "singularity", "kubectl"}
    | {"conda", "mamba", "micromamba", "uv", "pixi", "poetry", "sshpass", "ssh"}
)
_BEFORE_A_BUILTIN = ("command", "builtin", "time")
_SCRIPT_OPTION = {
    **dict.fromkeys(
        ("su", "runuser", "sg", "flock", "script"), re.compile(r"-[a-z]*c|--command(?:=(.*))?", re.S)
    ),
    "sbatch": re.compile(r"--wrap(?:=(.*))?", re.S),
}
_SHELL_OPTION_WITH_VALUE = re.compile(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file")
_SSH_OPTION_WITH_VALUE = re.compile(r"-[A-Za-z0-9]*[BbcDEeFIiJLlmOoPpQRSWw]")
_WATCH_OPTION_WITH_VALUE = re.compile(r"-n|--interval")
_SOURCING = (".", "source")
_STANDARD_INPUT = ("-", "/dev/stdin")


def scripts_among(words: Sequence[str]) -> Iterator[str]:
    """The texts that the command has a shell run, as `sh -c` and `eval` do."""
    first, *rest = without_builtin_prefix(words) or [""]
    if first == "eval":
        yield " ".join(rest)
    elif first in ("trap", "alias", "tmux"):
        yield from (word.partition("=")[2] if first == "alias" else word for word in rest)
    elif first == "watch":
        yield " ".join(_split_options(rest, _WATCH_OPTION_WITH_VALUE)[1])
    elif first == "parallel":
        yield " ".join(takewhile(lambda word: not word.startswith(":::"), rest))
    for index, word in enumerate(words):
        name = _program(word)
        if name in SHELLS:
            options, operands = _split_options(words[index + 1 :], _SHELL_OPTION_WITH_VALUE)
            if _has_flag(options, "c"):
                yield from operands[:1]
        elif name == "ssh" and _may_be_run(words, index):
            yield " ".join(_remote_command(words[index + 1 :]))
            return  # the rest is in that script
        elif name in _SCRIPT_OPTION and _may_be_run(words, index):
            yield from _option_values(words[index + 1 :], _SCRIPT_OPTION[name])


def runs_its_input(words: Sequence[str]) -> bool:
    """Whether the command takes a script from its standard input, as a bare `sh` does."""
    for index, word in enumerate(words):
        name = _program(word)
        is_sourcing = index == 0 and name in _SOURCING
        if is_sourcing or (name in (*SHELLS, "sbatch") and _may_be_run(words, index)):
            options, operands = _split_options(words[index + 1 :], _SHELL_OPTION_WITH_VALUE)
            return _has_flag(options, "s") or not operands or operands[0] in _STANDARD_INPUT
        if name == "ssh" and _may_be_run(words, index):
            remote = " ".join(_remote_command(words[index + 1 :])).split()
            return not remote or any(_program(one) in SHELLS for one in remote)
    return False


def runs_file(words: Sequence[str], path: str) -> bool:
    """Whether the command gives a file of that name to a shell."""
    for index, word in enumerate(words):
        if (index == 0 and word in _SOURCING) or _program(word) in (*SHELLS, "sbatch"):
            operands = _split_options(words[index + 1 :], _SHELL_OPTION_WITH_VALUE)[1]
            return bool(operands) and _program(operands[0]) == _program(path)
    return bool(words) and path.endswith(".sh") and _program(words[0]) == _program(path)


def variables_set_by(words: Sequence[str]) -> set[str]:
    if words and _program(words[0]) in ("read", "getopts", "mapfile", *_WRAPPERS):
        return {word.partition("=")[0] for word in words[1:] if "=" in word or words[0] not in _WRAPPERS}
    return set()


def without_builtin_prefix(words: Sequence[str]) -> list[str]:
    return list(dropwhile(lambda word: word in _BEFORE_A_BUILTIN, words))


def _program(word: str) -> str:
    return word.rpartition("/")[2]


def _may_be_run(words: Sequence[str], index: int) -> bool:
    return index == 0 or _program(words[0]) in _WRAPPERS


def _split_options(words: Sequence[str], with_value: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """The leading options, and all that follows them."""
    options, index = [], 0
    while index < len(words) and len(words[index]) > 1 and words[index][0] in "-+":
        options.append(words[index])
        index += 2 if with_value.fullmatch(words[index]) else 1
        if options[-1] == "--":
            break
    return options, list(words[index:])


def _has_flag(options: Sequence[str], letter: str) -> bool:
    return any(letter in option for option in options if not option.startswith("--"))


def _remote_command(arguments: Sequence[str]) -> list[str]:
    after_host = _split_options(arguments, _SSH_OPTION_WITH_VALUE)[1][1:]
    return _split_options(after_host, _SSH_OPTION_WITH_VALUE)[1]


def _option_values(arguments: Sequence[str], option: re.Pattern[str]) -> Iterator[str]:
    for index, word in enumerate(arguments):
        if match := option.fullmatch(word):
            yield from [match[1]] if match[1] else arguments[index + 1 : index + 2]

"""Digests the values that a job takes from its Snakefile, so that those on a node can be compared.

This file is sent with each job, and imports nothing of Tidemill. Values can be secret, so only digests go.
"""

from __future__ import annotations

import datetime
import dis
import hashlib
import numbers
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

MAX_DEPTH = 20
_JOBS_OWN = {"input", "output", "params", "wildcards", "threads", "resources", "log", "jobid", "name", "rule"}
_SCALARS = (str, bytes, numbers.Number, os.PathLike, datetime.date, type(None))
_SEPARATORS = r"\s,;:=\"'"


def values_of(job: Any) -> dict[str, object]:
    """Its params, and the variables and entries of `config` that its command or code can name."""
    rule = job.rule
    names = {start: name for name, (start, _) in job.params._get_names()}
    values: dict[str, Any] = {
        f"params.{names.get(index, index)}": value for index, value in enumerate(job.params)
    }
    is_script = not (rule.shellcmd or rule.is_run)
    code = rule.shellcmd or rule.run_func_src or ""
    scope = rule.workflow.globals if rule.shellcmd else rule.run_func.__globals__
    used = set(re.findall(r"\{(\w+)", code.replace("{{", "")))
    if rule.is_run:
        used = used - set(rule.run_func.__code__.co_varnames) | _globals_read(rule.run_func.__code__)
    values |= {name: scope[name] for name in (used - _JOBS_OWN - {"config"}) & scope.keys()}
    # A helper's lists and dicts are left out, as they are often caches.
    for helper in [each for each in values.values() if getattr(each, "__globals__", None) is scope]:
        read = _globals_read(helper.__code__) & scope.keys()
        values |= {name: scope[name] for name in read if isinstance(scope[name], _SCALARS)}
    if isinstance(config := scope.get("config"), Mapping):
        keys = [key for key in config if is_script or ("config" in used and str(key) in code)]
        values |= {f"config.{key}": config[key] for key in keys}
    return values


def _globals_read(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_read(each) for each in code.co_consts if isinstance(each, CodeType)))


def digests_of(values: Mapping[str, object], folders: Iterable[str], shared: Iterable[str]) -> dict[str, str]:
    """`folders` are the workflow's. Absolute paths outside them and `shared` may differ."""
    places = {sys.prefix: "/prefix"} | dict.fromkeys(set(folders) - {"/"}, ".")
    places |= {folder: "shared" + folder for folder in shared}
    place = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    known = re.compile(rf"(?:{place})(?![\w.-])")

    def spelled_alike(text: str) -> list[str]:
        words = re.findall(rf"//[^{_SEPARATORS}]*|[^{_SEPARATORS}]+", known.sub(lambda m: places[m[0]], text))
        return [re.sub(r"^(-\w)?/(?!/).*", r"\1/", word) for word in words]

    digests = {}
    for name, value in values.items():
        # Sorted, as the order of a set differs from one process to the next.
        words = sorted((keys, word) for keys, text in texts_in(value) for word in spelled_alike(text))
        digests[name] = hashlib.sha256(ascii(words).encode()).hexdigest()
    return digests


def texts_in(
    value: object, keys: tuple[str, ...] = (), depth: int = 0
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each with the keys that lead to it. Other objects than plain data have none."""
    if isinstance(value, _SCALARS):
        yield keys, str(value)
    elif isinstance(value, Mapping) and value is not os.environ and depth < MAX_DEPTH:
        for key, each in value.items():
            yield from texts_in(each, (*keys, os.path.basename(str(key))), depth + 1)
    elif isinstance(value, list | tuple | set | frozenset) and depth < MAX_DEPTH:
        for each in value:
            yield from texts_in(each, keys, depth + 1)

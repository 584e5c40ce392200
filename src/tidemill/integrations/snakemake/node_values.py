"""Digests the values that a job takes from its Snakefile, so that those on a node can be compared.

This file is sent with each job, and imports nothing of Tidemill. Values can be secret, so only digests go.
"""

from __future__ import annotations

import datetime
import hashlib
import numbers
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MAX_DEPTH = 20
_JOBS_OWN = {"input", "output", "params", "wildcards", "threads", "resources", "log", "jobid", "name", "rule"}
_SCALARS = (str, bytes, numbers.Number, os.PathLike, datetime.date, type(None))
_SEPARATORS = r"\s,;:=\"'"


def values_of(job: Any) -> dict[str, object]:
    """Its params, and the variables and entries of `config` that its command or code can name."""
    rule = job.rule
    names = {start: name for name, (start, _) in job.params._get_names()}
    values = {f"params.{names.get(index, index)}": value for index, value in enumerate(job.params)}
    if rule.shellcmd:
        code, scope = " ".join(re.findall(r"\{([^{}]*)\}", rule.shellcmd)), rule.workflow.globals
    else:
        code, scope = rule.run_func_src or "", rule.run_func.__globals__ if rule.run_func else {}
    words = set(re.findall(r"\w+", code))
    values |= {name: scope[name] for name in words - _JOBS_OWN - {"config"} if name in scope}
    is_script = not (rule.shellcmd or rule.is_run)
    for key, value in scope.get("config", {}).items():
        if is_script or ("config" in words and str(key) in code):
            values[f"config.{key}"] = value
    return values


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

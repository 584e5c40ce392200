"""Finds the files that a job is likely to read although its rule does not list them under `input:`."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tidemill.integrations.snakemake.node_values import texts_in, values_of
from tidemill.integrations.snakemake.workflow_files import script_of

MAX_WORDS = 2000
# These replace the suffix of the file that they belong to. Other indexes add theirs to its whole name.
_INDEX_SUFFIX = (
    r"bai|crai|csi|dict|idx|index|(rev\.)?\d\.(bt2|ht2|ebwt)l?|bim|fam|pvar|psam|dbf|shx|prj|cpg|hdr"
)


def undeclared_paths(members: Iterable[Any], inputs: Iterable[str]) -> set[str]:
    """The files and folders that its rules spell out, and the indexes beside those and its inputs."""
    words = dict.fromkeys(word for job in members for word in _words_of(job) if _may_be_path(word))
    named = list(islice(words, MAX_WORDS))
    found = {os.path.abspath(path) for word in named for path in _matches(word)}
    # A bare word is no prefix, or `sort` would bring `sort.bam`.
    prefixes = {os.path.abspath(word) for word in named if "/" in word}
    return found | set(_beside({*inputs, *found, *prefixes}))


def _matches(word: str) -> list[str]:
    return [word] if os.path.exists(word) else glob.glob(word)


def _may_be_path(word: str) -> bool:
    """Not a bare `*` or `/`, which are arithmetic as often as not, nor a pattern over the whole machine."""
    return bool(re.search(r"\w", word)) and not (word.startswith("/") and "*" in word)


def _words_of(job: Any) -> Iterator[str]:
    code = job.rule.run_func_src if job.rule.is_run else ""
    if os.path.isfile(script := script_of(job.rule)):
        code = Path(script).read_text(errors="replace")
    texts = [job.shellcmd or "", *(quoted for _, quoted in re.findall(r"""(["'])(.*?)\1""", code))]
    for name, value in values_of(job).items():
        if not name.startswith("config.") or name.removeprefix("config.") in code:
            texts += [text for _, text in texts_in(value)]
    for text in texts:
        if text.isprintable():
            yield text  # a name with spaces
        yield from re.findall(r"[\w./*?+@%-]+", text)


def _beside(paths: set[str]) -> Iterator[str]:
    """As `ref.fa.fai` and `ref.dict` are beside `ref.fa`. A path may be a mere prefix, as `ref` is."""
    stems = {os.path.splitext(path)[0] for path in paths}
    for folder in filter(os.path.isdir, set(map(os.path.dirname, paths))):
        for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            for dot in re.finditer(r"\.", name):
                start, suffix = os.path.join(folder, name[: dot.start()]), name[dot.end() :]
                if start in paths or (start in stems and re.fullmatch(_INDEX_SUFFIX, suffix)):
                    yield os.path.join(folder, name)

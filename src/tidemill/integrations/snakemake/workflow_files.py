"""Asks Snakemake which files a workflow and its jobs have. All paths that come out are absolute."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any
from unittest import mock

from snakemake.checkpoints import Checkpoint
from snakemake.io import WILDCARD_REGEX

from tidemill.integrations.snakemake.node_main import is_plain, is_within
from tidemill.model.errors import InputError

# Another rule's input up to this size is sent too, as a Snakefile often reads a table that is also one.
MAX_TABLE_BYTES = 4 << 20
BLOCK_BYTES = 4096  # the least that a file counts for
_GLOB_CALL = re.compile(r"""glob(?:_wildcards)?\(\s*["']([^"']+)""")


def members_of(job: Any) -> list[Any]:
    """Each comes after those that it needs."""
    return list(job) if job.is_group() else [job]


def paths_of(files: Iterable[Any]) -> list[str]:
    return [os.path.abspath(file) for file in files if is_plain(file)]


def script_of(rule: Any) -> str:
    """The path of its script or notebook, if it has one."""
    script = rule.script or rule.notebook
    if not isinstance(script, str | Path):
        return ""
    return os.path.join(rule.basedir.get_path_or_uri(secret_free=True), script)


def is_bulky(path: str) -> bool:
    files = Path(path).rglob("*") if os.path.isdir(path) else [Path(path)]
    sizes = (max(file.stat().st_size, BLOCK_BYTES) for file in files if file.is_file())
    return any(total > MAX_TABLE_BYTES for total in accumulate(sizes))


class WorkflowFiles:
    def __init__(self, workflow: Any, shared: list[str]) -> None:
        self._workflow = workflow
        self.shared = shared
        self.start: str = workflow.workdir_init  # where the Snakefile begins to be read
        self.workdir = os.getcwd()  # where `workdir:` has led from there
        self.snakefile = os.path.join(self.start, workflow.main_snakefile)
        folders = {self.start, self.workdir}
        if os.path.exists(self.snakefile):
            folders.add(os.path.dirname(os.path.abspath(self.snakefile)))
        self.folders = sorted(folders)
        whole = folders - {"/", str(Path.home())}
        self.trees = sorted(folder for folder in whole if not is_within(folder, whole - {folder}))
        self.products: set[str] = set()
        self.unfinished_products: set[str] = set()  # out of date, or being written
        self.bulky_inputs: set[str] = set()
        self.first_inputs = self._matches_of_patterns()  # and those that no rule makes, and files like them
        self._jobs: set[Any] = set()
        self._inputs: set[str] = set()
        self._kinds: set[tuple[str, str]] = set()

    def refresh(self) -> None:
        """A checkpoint adds jobs."""
        new = [job for job in self._workflow.dag.jobs if job not in self._jobs]
        self._jobs.update(new)
        self.products.update(path for job in new for path in paths_of(job.products()))
        unfinished = self._workflow.dag.needrun_jobs()
        self.unfinished_products = {path for job in unfinished for path in paths_of(job.products())}
        inputs = {path for job in new for path in paths_of(self._own(job.input))} - self._inputs
        self._inputs |= inputs
        for path in filter(os.path.exists, inputs - self.products):
            if is_bulky(path):
                self.bulky_inputs.add(path)
            self.first_inputs.add(path)
            self._add_files_like(path)
        self.first_inputs -= self.products

    def _matches_of_patterns(self) -> set[str]:
        """What the Snakefile may have found by a pattern, even if this run has no job that reads it."""
        patterns = [f for rule in self._workflow.rules for f in rule.input if isinstance(f, str) and "{" in f]
        for path in self.sources():
            patterns += _GLOB_CALL.findall(Path(path).read_text(errors="replace"))
        globs = {WILDCARD_REGEX.sub("*", str(pattern)) for pattern in patterns}
        near = (each for each in globs if not os.path.isabs(each) or is_within(each, self.folders))
        found = (os.path.abspath(path) for each in near for path in glob.glob(each))
        return {path for path in found if os.path.isfile(path) and not is_within(path, self.shared)}

    def _add_files_like(self, path: str) -> None:
        """The pattern that found it would also find these, though no job of this run needs them."""
        folder, suffix = kind = os.path.dirname(path), os.path.splitext(path)[1]
        if suffix and kind not in self._kinds and os.access(folder, os.R_OK):
            self._kinds.add(kind)
            self.first_inputs.update(f"{folder}/{n}" for n in os.listdir(folder) if n.endswith(suffix))

    def sources(self) -> list[str]:
        """What Snakemake is known to read, whether or not git ignores it."""
        workflow = self._workflow
        named = [each.get_path_or_uri(secret_free=True) for each in workflow.included]
        named += map(str, workflow.configfiles)
        named += filter(None, map(script_of, workflow.rules))
        paths = (
            os.path.normpath(os.path.join(base, n)) for n in named for base in {self.start, self.workdir}
        )
        return [path for path in paths if os.path.isfile(path) and not is_within(path, self.shared)]

    def inputs(self, job: Any) -> list[str]:
        """With the outputs that it updates, and those of the checkpoints that it asks for."""
        members = members_of(job)
        made = {file for each in members for file in each.products()}
        files = [file for each in members for file in each.input if file not in made]
        files += [file for file in made if file.flags.get("update") and os.path.exists(file)]
        files += [file for each in members for file in self._checkpoint_outputs(each) if os.path.exists(file)]
        return self._checked(files)

    def outputs(self, job: Any) -> list[str]:
        """With its logs and benchmarks."""
        return self._checked([file for each in members_of(job) for file in each.products()])

    def _checkpoint_outputs(self, job: Any) -> list[Any]:
        if not self._workflow.checkpoints.created_output:
            return []
        outputs, get = [], Checkpoint.get

        def noting_get(checkpoint: Any, /, **wildcards: object) -> Any:
            found = get(checkpoint, **wildcards)
            outputs.extend(found.output)
            return found

        # Snakemake keeps no record of which checkpoints a job's functions ask for.
        with mock.patch.object(Checkpoint, "get", noting_get):
            job.rule.expand_input(job.wildcards_dict, groupid=self._workflow.group_settings.local_groupid)
            job.rule.expand_params(job.wildcards_dict, job.input, job.output, job)
        return outputs

    def _own(self, files: Iterable[Any]) -> Iterator[Any]:
        """Those that have a place in a working copy."""
        for file in files:
            is_near = not os.path.isabs(file) or is_within(os.path.normpath(file), self.folders)
            if is_near and not is_within(file, self.shared):
                yield file

    def _checked(self, files: list[Any]) -> list[str]:
        own = set(self._own(files))
        for file in files:
            if is_plain(file) and file not in own and not is_within(file, self.shared):
                raise InputError(
                    f"{file} is an absolute path outside the workflow's folder, which a node would not have. "
                    "Give a relative path, through a symlink if you like, or add "
                    f"`--tidemill-shared {os.path.dirname(file)}` if every node has that folder."
                )
        return sorted(set(paths_of(own)))

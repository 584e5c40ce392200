"""The options that `run` and `submit` share. Their meaning and checks are in `config.job_keys`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import click

from tidemill.config.jobs.options import JOB_OPTIONS, JobOptions, parse_options
from tidemill.model.errors import InputError

_BARE = "\0"  # stands for --after-any without a job; no argument can hold it
_SWITCHES = ("in_place", "exclusive")  # a project may turn them on, so each has a --no- form
_FLAGS = ("dry_run", "no_workdir", *_SWITCHES)
_REPEATED = ("after", "after_any", "output", "env", "env_file", "secret", "setup_key", "checkpoint")
_METAVARS = {
    "cpus": "N",
    "memory": "SIZE",
    "scratch": "SIZE",
    "gpus": "[MODEL,...:]N",
    "gpu_memory": "SIZE",
    "name": "NAME",
    "queue": "NAME",
    "priority": "N",
    "pool": "NAME",
    "market": "MARKET",
    "instance_type": "TYPE",
    "retries": "N",
    "timeout": "DURATION",
    "queue_timeout": "DURATION",
    "grace": "DURATION",
    "checkpoint": "PATH",
    "checkpoint_every": "DURATION",
    "after": "JOB",
    "after_any": "[JOB]",
    "array": "N",
    "each": "FILE.csv",
    "max_parallel": "N",
    "nodes": "N|MIN:MAX",
    "engine": "ray|dask",
    "workdir": "DIR",
    "output": "GLOB",
    "env": "K[=V]",
    "env_file": "FILE",
    "secret": "K",
    "environment": "auto|none|FILE",
    "setup": "CMD",
    "setup_key": "FILE",
    "image": "IMAGE",
}
_HELP = {
    "after_any": "A job that must end first, in any way. With no job, makes every --after so.",
    "env": "A variable for the job. With no value, it has yours.",
}


class JobCommand(click.Command):
    """Takes a job's options, and then its command; nothing after the command's first word is Tidemill's."""

    allow_interspersed_args = False

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        options = [_option(key.name, key.help) for key in JOB_OPTIONS if key.name in (*_FLAGS, *_METAVARS)]
        command = click.Argument(["command"], nargs=-1, type=click.UNPROCESSED, metavar="-- CMD [ARG]...")
        self.params = [*options, *self.params, command]


def _option(name: str, text: str) -> click.Option:
    flag, text = "--" + name.replace("_", "-"), _HELP.get(name, text)
    if name in _SWITCHES:
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text)
    if name in _FLAGS:
        return click.Option([flag], is_flag=True, help=text)
    settings: dict[str, Any] = {"is_flag": False, "flag_value": _BARE} if name == "after_any" else {}
    if name in ("workdir", "each", "setup_key", "env_file"):
        settings["type"] = click.Path(readable=False)  # for completion
    repeats = name in _REPEATED
    return click.Option(
        [flag], metavar=_METAVARS[name], multiple=repeats, help=text + " Repeats." * repeats, **settings
    )


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if value not in (None, ()) and (value is not False or name in _SWITCHES)
    }


def parse_job(command: Sequence[str], options: dict[str, Any]) -> JobOptions:
    if len(command) == 1 and _is_yaml_file(command[0]):
        raise InputError(f"{command[0]} is not a program. For a file of jobs, use `tidemill submit -f FILE`.")
    options = given(options)
    if _BARE in options.get("after_any", ()):
        named = tuple(job for job in options["after_any"] if job != _BARE)
        options["after_any"] = (*named, *options.pop("after", ())) or True
    return parse_options(list(command), options)


def _is_yaml_file(word: str) -> bool:
    return word.endswith((".yaml", ".yml")) and os.path.isfile(word) and not os.access(word, os.X_OK)

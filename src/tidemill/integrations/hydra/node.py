"""Does one run of a multirun in a job. It travels by value, so it must import nothing of Tidemill's."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.resolvers import oc

# Stands for `hydra.job.id` until the job has one. It looks like a number too, so YAML quotes it alike.
JOB_ID = "9081726354.0918273645"
# In the working copy, in place of a sweep's folder that is not in the workdir.
OUTSIDE = ".tidemill-sweep"


@dataclass
class App:
    """What all the runs share."""

    task_function: TaskFunction
    callbacks: Any
    state: Any  # Hydra's singletons and OmegaConf's resolvers
    workdir: str  # on the submitter's computer
    cwd: str  # relative to the workdir


@dataclass
class Run:
    config: DictConfig
    sweep_dir: str  # relative to the workdir
    subdir: str
    is_relative: bool  # whether the app is to see a relative `hydra.sweep.dir`
    hydra_yaml: str  # with the submitter's paths
    targets: dict[str, object]  # what the config names in `__main__`
    variables: list[str]  # the names in the config that the submitter has set as variables


def do_run(app: App, run: Run) -> object:
    """Raises what the task raised, so that the job fails too."""
    working_copy, job_id = os.getcwd(), os.environ["TIDEMILL_JOB_ID"]
    os.makedirs(app.cwd, exist_ok=True)
    os.chdir(app.cwd)
    Singleton.set_state(app.state)
    setup_globals()
    _refuse_unsent(run.variables)
    if run.targets:
        sys.modules["__main__"] = script = ModuleType("__main__")
        vars(script).update(run.targets)

    hydra = run.config.hydra
    sweep_dir = os.path.normpath(os.path.join(working_copy, run.sweep_dir.replace(JOB_ID, job_id)))
    subdir = run.subdir.replace(JOB_ID, job_id)
    with flag_override(hydra, "readonly", False):
        _move_sources(app, working_copy, run.config)
        hydra.job.id = job_id
        hydra.runtime.cwd = _literal(os.getcwd())
        hydra.sweep.dir = _literal(os.path.relpath(sweep_dir) if run.is_relative else sweep_dir)
        hydra.sweep.subdir = _literal(subdir)
    context = HydraContext(config_loader=None, callbacks=app.callbacks)  # type: ignore[arg-type]
    saved = hydra.output_subdir and Path(sweep_dir, subdir, hydra.output_subdir, "hydra.yaml")
    try:
        return run_job(
            app.task_function, run.config, "hydra.sweep.dir", "hydra.sweep.subdir", context
        ).return_value
    except SystemExit as leaving:
        # Raised again at the submitter, it would end the multirun as a success and hide other runs' errors.
        if leaving.code in (0, None):
            return None
        raise
    finally:
        if saved:
            with contextlib.suppress(FileNotFoundError):  # the app removed its folder
                saved.write_text(run.hydra_yaml.replace(JOB_ID, job_id), encoding="utf-8")


def _literal(text: str) -> str:
    return text.replace("${", r"\${")


def _refuse_unsent(names: list[str]) -> None:
    """Or else `${oc.env:NAME,default}` would quietly give the default, unlike on the submitter's computer."""

    def variable(name: str, *default: object) -> str | None:
        if name in names and name not in os.environ:
            raise LookupError(
                f"The variable {name} is set where the multirun was started, but was not sent to this job. "
                f"Add hydra.launcher.secret=[{name}], or unset it there."
            )
        return oc.env(name, *default)

    if any(name not in os.environ for name in names):
        OmegaConf.register_new_resolver("oc.env", variable, replace=True)


def _move_sources(app: App, working_copy: str, config: DictConfig) -> None:
    """So that the task's `__file__`, and the configs that `hydra.compose` reads, are in the working copy."""

    def moved(source: str) -> str:
        path = Path(source.removeprefix("file://"))
        is_inside = path.is_relative_to(app.workdir)
        return str(working_copy / path.relative_to(app.workdir)) if is_inside else source

    variables = getattr(inspect.unwrap(app.task_function), "__globals__", {})
    if variables.get("__file__"):
        variables["__file__"] = moved(variables["__file__"])
    for source in config.hydra.runtime.config_sources:
        source.path = _literal(moved(source.path))
    if GlobalHydra.instance().is_initialized():
        loader: Any = GlobalHydra.instance().config_loader()
        for element in loader.get_search_path().get_path():
            element.path = moved(element.path)
        loader.repository.initialize_sources(loader.get_search_path())

"""One run as the submitter sees it: where Hydra would put its folder, what its job gets, and its return."""

from __future__ import annotations

import copy
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobRuntime, JobStatus
from hydra.version import base_at_least
from omegaconf import DictConfig, OmegaConf, flag_override

from tidemill.client.connection import Connection
from tidemill.client.outputs import Fetched, fetch_outputs
from tidemill.integrations.hydra import node
from tidemill.integrations.hydra.node import JOB_ID, OUTSIDE
from tidemill.schema.views import JobView


class Run:
    """All that decides the folder is resolved once and here, so that the job and the submitter agree."""

    def __init__(self, config: DictConfig, number: int) -> None:
        self.number = number
        self._config = config
        hydra = config.hydra
        hydra.job.num, hydra.job.id = number, JOB_ID
        outer = HydraConfig.instance().cfg
        try:
            HydraConfig.instance().set_config(config)  # for ${hydra:...}
            self._sweep_dir, subdir = str(hydra.sweep.dir), str(hydra.sweep.subdir)
            options = cast(dict[str, Any], OmegaConf.to_container(hydra.launcher, resolve=True))
            self.default_name = re.sub(r"[^\w-]", "_", hydra.job.name)
            chdir = hydra.job.chdir
        finally:
            HydraConfig.instance().cfg = outer
        self.options = {name: value for name, value in options.items() if value is not None}
        del self.options["_target_"]
        self._changes_folder = not base_at_least("1.2") if chdir is None else chdir
        self._output_dir = os.path.join(self._sweep_dir, subdir)
        self._cwd = os.getcwd()
        # Symlinks are followed here, since one that leads out of the workdir leads nowhere on a node.
        self._folder, root = Path(self._output_dir).resolve(), Path(self._sweep_dir).resolve()
        self._root = root if self._folder.is_relative_to(root) else self._folder
        with flag_override(hydra, "readonly", False):
            hydra.runtime.output_dir = os.path.abspath(self._output_dir)

    def for_node(self, workdir: Path) -> node.Run:
        config = copy.deepcopy(self._config)
        with flag_override(config.hydra, "readonly", False):
            # As plain values, so that the node does without the sweeper's package.
            config.hydra.sweeper = OmegaConf.to_container(config.hydra.sweeper, enum_to_str=True)
        text, main = OmegaConf.to_yaml(config), vars(sys.modules["__main__"])
        is_inside = self._root.is_relative_to(workdir)
        return node.Run(
            config,
            sweep_dir=str(self._root.relative_to(workdir)) if is_inside else OUTSIDE,
            subdir=str(self._folder.relative_to(self._root)),
            is_relative=is_inside and not os.path.isabs(self._sweep_dir),
            hydra_yaml=OmegaConf.to_yaml(OmegaConf.masked_copy(self._config, "hydra")),
            targets={name: main[name] for name in re.findall(r"\b__main__\.(\w+)", text) if name in main},
            variables=sorted(set(re.findall(r"\w+", text)) & set(os.environ)),
        )

    def fetch(self, connection: Connection, job: JobView, workdir: Path) -> list[Fetched]:
        """The run's folder, and whatever else it wrote in the working copy."""

        def in_workdir(path: str) -> str:
            return "" if path.partition("/")[0] == OUTSIDE else path

        def in_root(path: str) -> str:
            top, _, rest = path.partition("/")
            return rest if top == OUTSIDE else ""

        places = [(workdir, in_workdir)]
        if not self._root.is_relative_to(workdir):
            places.append((Path(str(self._root).replace(JOB_ID, job.id)), in_root))
        return [fetch_outputs(connection, job, folder, place=place) for folder, place in places]

    def returned(self, job_id: str, value: object, error: BaseException | None) -> JobReturn:
        """As Hydra's own launcher gives it, with this computer's paths."""
        hydra = self._config.hydra
        output_dir = self._output_dir.replace(JOB_ID, job_id)
        with flag_override(hydra, "readonly", False):
            hydra.job.id, hydra.runtime.output_dir = job_id, os.path.abspath(output_dir)
        task_cfg = copy.deepcopy(self._config)
        with flag_override(task_cfg, ["struct", "readonly"], False):
            del task_cfg["hydra"]
        done = JobReturn(
            overrides=list(cast(list[str], OmegaConf.to_container(hydra.overrides.task))),
            cfg=task_cfg,
            hydra_cfg=OmegaConf.masked_copy(self._config, "hydra"),
            working_dir=output_dir if self._changes_folder else self._cwd,
            task_name=JobRuntime.instance().get("name"),
            status=JobStatus.COMPLETED,
            _return_value=value,
        )
        return done if error is None else replace(done, status=JobStatus.FAILED, _return_value=error)

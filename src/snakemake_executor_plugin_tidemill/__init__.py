"""Snakemake finds `--executor tidemill` by this package's name.

Every Snakemake beside Tidemill imports it, whatever its version and executor, so it loads little.
"""

from importlib import metadata
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import AbstractExecutor

from tidemill.integrations.snakemake.settings import ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]


class Executor(AbstractExecutor):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        from packaging.specifiers import SpecifierSet

        if (version := metadata.version("snakemake")) not in SpecifierSet(">=9.27,<10", prereleases=True):
            raise WorkflowError(
                f"Tidemill does not work with Snakemake {version}. Run `pip install 'tidemill[snakemake]'`."
            )
        from tidemill.integrations.snakemake.executor import TidemillExecutor

        return TidemillExecutor(*args, **kwargs)

"""Snakemake's own tests for executors."""

import pytest

suite = pytest.importorskip("snakemake.common.tests")


@pytest.mark.usefixtures("shared_home")
class TestSnakemakesSuite(suite.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "tidemill"

    def get_executor_settings(self):
        return None

    def get_assume_shared_fs(self):
        return False

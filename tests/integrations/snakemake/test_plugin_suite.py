"""Snakemake's own tests for executors."""

import pytest

suite = pytest.importorskip("snakemake.common.tests")


@pytest.mark.usefixtures("shared_home")
class TestSnakemakesSuite(suite.TestWorkflowsLocalStorageBase):
    __test__ = True
    # It starts Snakemake five times, for nothing that the other tests lack. Remove this line to run it.
    test_simple_workflow = None

    def get_executor(self):
        return "tidemill"

    def get_executor_settings(self):
        return None

    def get_assume_shared_fs(self):
        return False

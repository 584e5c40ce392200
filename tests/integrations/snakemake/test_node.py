"""What runs on a node before the rule does."""

import glob
import json
import os
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from tidemill.client.variable_notes import names_read
from tidemill.config.jobs.parsing import parse_options
from tidemill.integrations.snakemake import node_main
from tidemill.integrations.snakemake.node_values import digests_of, values_of


@pytest.mark.parametrize(
    ("submitted", "on_node", "is_same"),
    [
        (1, 0, False),
        ("--fast", "", False),
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}, False),
        (["a", "b"], ["a"], False),
        ("/my work/big.pt", "/node/work/small.pt", False),
        ("/mnt/ref/hg38", "/mnt/ref/hg19", False),
        ("s3://one/x", "s3://two/x", False),
        ("--model=/my work/big.pt", "--model=/node/work/big.pt", True),
        (Path("/my work"), Path("/node/work"), True),
        ("-T/tmp/one", "-T/scratch/two", True),
        ("a,b", "b,a", True),
        (object(), object(), True),
    ],
)
def test_values_are_compared_apart_from_where_a_machine_keeps_things(submitted, on_node, is_same):
    here = digests_of({"x": submitted}, ["/my work"], ["/mnt/ref"])
    assert (here == digests_of({"x": on_node}, ["/my work", "/node/work"], ["/mnt/ref"])) == is_same


RUN = """
SEED, SIZE, CACHE, sample, unused = 1, 2, [], "the last of a loop", 3
config = {"rate": 4, "other": 5}
def helper():
    return SIZE, CACHE
def run():
    for sample in "ab":
        shell("awk '{{unused}}' {sample} {SEED}", helper(), config["rate"])
"""


def test_the_values_of_a_run_block_are_those_that_it_reads():
    exec(RUN, scope := {})
    rule = SimpleNamespace(
        shellcmd=None, is_run=True, run_func=scope["run"], run_func_src=RUN[RUN.index("def run") :]
    )
    job = SimpleNamespace(rule=rule, params=pytest.importorskip("snakemake.iocontainers").Params(["-v"]))
    assert values_of(job).keys() == {"params.0", "SEED", "SIZE", "helper", "config.rate"}


def test_a_folder_is_listed_in_the_submitters_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcd":
        Path(name).touch()
    wanted = os.listdir()[::-1]
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, getattr(os, name))  # so that it is put back

    node_main.list_folders_in_order({".": ["gone", *wanted]})

    assert os.listdir() == next(os.walk("."))[2] == glob.glob("*") == wanted


@pytest.mark.parametrize("found", ["8.1", "none"])
def test_another_snakemake_on_the_node_is_named(tmp_path, monkeypatch, found):
    def version(name):
        if found == "none":
            raise metadata.PackageNotFoundError(name)
        return found

    (tmp_path / node_main.JOB_FILE).write_text(json.dumps({"version": "9.27.2"}))
    monkeypatch.setattr(node_main, "__file__", str(tmp_path / "run.py"))
    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(SystemExit, match=f"{sys.executable}, has {found}. Add snakemake==9.27.2 to"):
        node_main.main()


def test_another_snakemake_here_is_refused(monkeypatch):
    plugin = pytest.importorskip("snakemake_executor_plugin_tidemill")
    monkeypatch.setattr(metadata, "version", lambda name: "9.26.0")
    with pytest.raises(plugin.WorkflowError, match=r"Snakemake 9\.26\.0\. Run `pip install"):
        plugin.Executor()


def test_the_variables_that_a_workflow_reads_are_seen(tmp_path):
    (tmp_path / "Snakefile").write_text('SEED = os.environ.get("SEED")')
    (tmp_path / "more.smk").write_text('shell: "echo $ONE ${{TWO}}"')
    spec = parse_options(["true"], {}).spec
    assert names_read(spec, tmp_path, ["Snakefile", "more.smk"]) >= {"SEED", "ONE", "TWO"}

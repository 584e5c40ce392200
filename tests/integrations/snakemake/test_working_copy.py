import os
import subprocess
from types import SimpleNamespace

import pytest

from tidemill.config.home import Home

working_copy = pytest.importorskip("tidemill.integrations.snakemake.working_copy")


undeclared_files = pytest.importorskip("tidemill.integrations.snakemake.undeclared_files")


@pytest.fixture
def work(tmp_path, monkeypatch):
    (folder := tmp_path.resolve() / "work").mkdir()
    monkeypatch.chdir(folder)
    return folder


def write(work, sizes):
    for name, size in sizes.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(bytes(size))


def copy_of(work, inputs, outputs, undeclared=(), **kinds):
    def whole(names):
        return [f"{work}/{name}" for name in names]

    files = SimpleNamespace(
        start=str(work), workdir=str(work), trees=[str(work)], folders=[str(work)], shared=[], sources=list
    )
    for kind in ("products", "unfinished_products", "bulky_inputs", "first_inputs"):
        setattr(files, kind, set(whole(kinds.get(kind, ()))))
    home = Home(work.parent / "home")
    return working_copy.WorkingCopy(files, home, whole(inputs), whole(outputs), [], undeclared)


def test_a_large_input_stays_out_of_the_snapshot_unless_the_job_writes_in_it(work, monkeypatch):
    monkeypatch.setattr(working_copy, "LARGE_INPUT_BYTES", 100)
    write(work, {"ref/big": 100, "small": 1, "both/in": 100, "both/old": 1, "other": 100})
    inputs, outputs, other = ["ref/big", "small", "both"], ["both/old"], ["other"]

    copy = copy_of(work, inputs, outputs, products=outputs, bulky_inputs=other, first_inputs=other)

    assert copy.large_inputs == [f"{work}/ref/big"]
    kinds = {entry.path: entry.target or entry.size for entry in copy.snapshot([]).manifest.entries}
    assert kinds == {"ref": 0, "small": 1, "both": 0, "both/in": 100, "other": working_copy.NOT_SENT}


def test_a_job_gets_the_indexes_of_its_inputs_and_what_its_command_names(work):
    subprocess.run(["git", "init", "--quiet"], check=True)
    (work / ".git/info/exclude").write_text("*")
    sent = ["in/a.bam", "in/a.bam.bai", "in/a.dict", "ref/genome.1.bt2", "bin/help.sh", "res/1.n", "few/x"]
    kept = ["in/a.sam", "in/b.bam.bai", ".env", "listed.txt", "sort.txt", "many/x", "res/out.n"]
    write(work, dict.fromkeys([*sent, *kept, "res/stale.n", "res/unnamed"], 1) | {"many/big": 5 << 20})
    (work / ".tidemillignore").write_text("listed.txt")
    command = "sh bin/help.sh --index=ref/genome res/*.n few many/ .env listed.txt . | sort >res/out.n"
    rule = SimpleNamespace(
        shellcmd=command, workflow=SimpleNamespace(globals={}), is_run=False, script=None, notebook=None
    )
    job = SimpleNamespace(
        rule=rule, shellcmd=command, params=pytest.importorskip("snakemake.iocontainers").Params()
    )
    undeclared = undeclared_files.undeclared_paths([job], [os.path.abspath("in/a.bam")])
    products = ["res/1.n", "res/out.n", "res/stale.n", "res/unnamed"]

    copy = copy_of(
        work, ["in/a.bam"], ["res/out.n"], undeclared, products=products, unfinished_products=["res/stale.n"]
    )

    entries = copy.snapshot([]).manifest.entries
    assert {entry.path for entry in entries if entry.digest} == set(sent)
    assert {entry.path for entry in entries if entry.target} == {"res/stale.n", "res/unnamed"}
    assert copy.partial_folders == [f"{work}/many"]
    assert copy.listing_orders()["in"] == os.listdir("in")

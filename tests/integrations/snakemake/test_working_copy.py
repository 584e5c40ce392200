from types import SimpleNamespace

import pytest

from tidemill.config.home import Home

working_copy = pytest.importorskip("tidemill.integrations.snakemake.working_copy")


def test_a_large_input_stays_out_of_the_snapshot_unless_the_job_writes_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(working_copy, "LARGE_INPUT_BYTES", 100)
    work = tmp_path.resolve() / "work"
    for name, size in {"ref/big": 100, "small": 1, "both/in": 100, "both/old": 1, "other": 100}.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(bytes(size))
    other, output = {f"{work}/other"}, f"{work}/both/old"
    folders = {"start": str(work), "workdir": str(work), "trees": [str(work)]}
    files = SimpleNamespace(
        **folders, sources=list, products={output}, bulky_inputs=other, first_inputs=other
    )
    inputs = [f"{work}/{name}" for name in ("ref/big", "small", "both")]

    copy = working_copy.WorkingCopy(files, Home(tmp_path / "home"), inputs, [output], [])

    assert copy.large_inputs == [f"{work}/ref/big"]
    kinds = {entry.path: entry.target or entry.size for entry in copy.snapshot([]).manifest.entries}
    assert kinds == {"ref": 0, "small": 1, "both": 0, "both/in": 100, "other": working_copy.NOT_SENT}

import pytest
from click.testing import CliRunner

from benchmarks.cost.data import write_jobs
from tests.sim.rig import JOBS, Rig
from tidemill.core.step import Core


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.fixture
def run(rig, monkeypatch):
    monkeypatch.setenv("TIDEMILL_HOME", str(rig.folder))
    monkeypatch.chdir(rig.folder)
    rig.config()
    write_jobs(rig.folder / "jobs.csv", JOBS)
    return lambda command, *args: CliRunner().invoke(command, args, catch_exceptions=False).stdout


@pytest.fixture(autouse=True)
def validate_every_step(monkeypatch):
    step = Core.step

    def validated_step(core, happened, now):
        made = step(core, happened, now)
        core.validate(made)
        return made

    monkeypatch.setattr(Core, "step", validated_step)

import pytest

from tests.sim.rig import Rig
from tidemill.core.step import Core


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.fixture(autouse=True)
def validate_every_step(monkeypatch):
    step = Core.step

    def validated_step(core, happened, now):
        made = step(core, happened, now)
        core.validate(made)
        return made

    monkeypatch.setattr(Core, "step", validated_step)

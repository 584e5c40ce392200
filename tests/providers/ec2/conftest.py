import pytest

from tests.providers.rig import EC2_POOL, FEW_TYPES, Rig


@pytest.fixture
def rig(cloud, tmp_path, monkeypatch):
    """Makes a Rig from pool settings, on a cloud that sells few types and never makes one wait."""
    cloud.sell_only(*FEW_TYPES)
    cloud.pending_s = cloud.stopping_s = 0
    cloud.throttling = False
    monkeypatch.setattr("tidemill.providers.ec2.aws.session.FIRST_PAUSE_S", 0.001)

    def make(home_id="home1", top_level=None, **settings):
        settings = EC2_POOL | {"market": "spot-first"} | settings
        settings = {key: value for key, value in settings.items() if value is not None}
        return Rig(tmp_path, settings, home_id, **top_level or {})

    return make

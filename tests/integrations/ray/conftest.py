from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples/ray/cluster.yaml"


@pytest.fixture
def ray_cloud(cloud, tmp_path, monkeypatch):
    cloud.sell_only(
        "m6a.large", "c6a.xlarge", "c6i.xlarge", "m6a.xlarge", "g5.xlarge", "c7g.large", "inf2.xlarge"
    )
    cloud.pending_s = cloud.stopping_s = 0
    cloud.throttling = False
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("tidemill.providers.ec2.aws.session.FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr("tidemill.integrations.ray.tag_writer.GATHER_S", 0.01)
    monkeypatch.setattr("ray.autoscaler._private.providers._provider_instances", {})
    return cloud


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The example cluster file, as a dict."""
    import yaml

    monkeypatch.chdir(tmp_path)
    return yaml.safe_load(EXAMPLE.read_text())


@pytest.fixture
def ray_up(ray_cloud, example):
    """Completes the example as `ray up` does, by Ray's own code."""
    from ray.autoscaler._private.commands import _bootstrap_config

    return lambda: _bootstrap_config(example, no_config_cache=True)

import pytest

POOL = {"provider": "ec2", "region": "us-east-1", "idle_timeout": "0s", "keep_stopped": "0s", "max_nodes": 4}


@pytest.fixture
def rent(home):
    """`rent(cloud, KEY=VALUE...)` gives the home a pool of two-cpu machines in that cloud, and returns it."""

    def configure(cloud, *, regions=("us-east-1",), **settings):
        cloud.sell_only("c6a.large", "m6a.large", "g5.xlarge")
        pool = POOL | {"instance_types": ["c6a.large"]} | settings
        home.configure({"pools": {region: pool | {"region": region} for region in regions}})
        return home

    return configure

"""A provider with one pool, driven as the controller drives it."""

import json
import uuid
from dataclasses import replace

from tidemill.config.loader import parse_config
from tidemill.model.machines import LaunchOrder
from tidemill.providers.base import Owner, open_provider

EC2_POOL = {"provider": "ec2", "region": "us-east-1", "instance_types": ["c6a.large"]}
FEW_TYPES = ("c6a.large", "c7g.large", "c6id.large", "g5.xlarge", "t3.micro", "c4.large", "h1.2xlarge")


class Rig:
    def __init__(self, folder, settings, home_id="home1", **top_level):
        self.config = parse_config(json.dumps({"pools": {"pool": settings}, **top_level}))
        self.pool = self.config.pools["pool"]
        self.owner = Owner(home_id, folder / home_id)
        self.restart()

    def restart(self):
        self.provider = open_provider(self.pool.site, self.owner)

    def change_pool(self, **fields):
        self.pool = replace(self.pool, **fields)

    def offers(self):
        return self.provider.offers(self.config, self.pool)

    def offer(self, market="on-demand", **fields):
        wanted = {"market": market, **fields}.items()
        return next(o for o in self.offers() if all(getattr(o, name) == value for name, value in wanted))

    def prepare(self, count=1, min_count=1, **fields):
        launch_id = uuid.uuid4().hex[:8]
        offer = self.offer(**fields)
        order = LaunchOrder(
            launch_id, f"token-{launch_id}", "the-proof", "pool", offer, min_count, count, "ada"
        )
        return json.loads(json.dumps(self.provider.prepare(self.pool, order)))

    def launch(self, count=1, **fields):
        return [machine.instance_id for machine in self.provider.launch(self.prepare(count, **fields))]

    def states(self, expected_ids=()):
        return {machine.instance_id: machine.state.value for machine in self.provider.machines(expected_ids)}

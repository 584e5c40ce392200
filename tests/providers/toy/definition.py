import os
from dataclasses import dataclass, replace
from functools import cached_property

from tests.providers.toy import RENTED_VARIABLE
from tidemill.config.providers import ProviderDefinition
from tidemill.config.settings import PoolConfig, SiteConfig
from tidemill.config.value_types import BadValue, Setting, list_of, name, whole
from tidemill.model.capabilities import Capabilities
from tidemill.model.offers import ON_DEMAND, Offer
from tidemill.model.resources import GIB, MILLI, Resources


@dataclass(frozen=True)
class Lab(SiteConfig):
    folder: str


@dataclass(frozen=True)
class ToyPool(PoolConfig):
    capabilities = Capabilities(has_fixed_size=True, costs_money=RENTED_VARIABLE in os.environ)
    machine_fields = ("cpus",)

    lab: str = ""
    hosts: tuple = ("ada",)
    cpus: int = 1

    @cached_property
    def site(self):
        return Lab(f"toy:{self.lab}", self.provider, self.lab)


class ToyDefinition(ProviderDefinition):
    pool_type = ToyPool
    site_type = Lab
    keys = (
        Setting("lab", name("a folder", max_chars=4096), "Where the hosts are.", required=True),
        Setting("hosts", list_of(name("a host's name", r"[a-z]+"), commas=True), "The hosts."),
        # The local provider has a key of this name too, with other bounds.
        Setting("cpus", whole(1, 4), "Of each host."),
    )
    first_config_text = "pools:\n  lab: {provider: toy, lab: /lab, hosts: [ada]}\n"

    def configure(self, start, values):
        pool = replace(start, **values)
        if values.get("max_nodes", 0) > len(pool.hosts):
            raise BadValue("the pool has fewer hosts. Add some.", "max_nodes")
        return replace(pool, max_nodes=min(pool.max_nodes, len(pool.hosts)))

    def estimate_offers(self, config, pool):
        return [Offer("desktop", ON_DEMAND, Resources(pool.cpus * MILLI, 2 * GIB, 0, GIB), hourly_usd=0.0)]


DEFINITION = ToyDefinition()

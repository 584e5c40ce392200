"""A pool's offers: each type that its image can run, in each of its subnets whose zone sells it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tidemill.config.settings import Config
from tidemill.inputs.names import listing
from tidemill.model.machines import Fault
from tidemill.model.offers import ON_DEMAND, SPOT, SPOT_FIRST, Offer
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.catalog.instance_types import InstanceType, is_burstable, select_types
from tidemill.providers.ec2.catalog.live_prices import PriceLists
from tidemill.providers.ec2.catalog.offers import make_offer, within_max_price
from tidemill.providers.ec2.catalog.price_files import built_in_prices, read_prices
from tidemill.providers.ec2.instances.images import Images, lacks_driver_for
from tidemill.providers.ec2.resources.network import Network, Subnet
from tidemill.providers.ec2.resources.placement import PlacementGroups
from tidemill.providers.ec2.settings import Ec2Pool


@dataclass(frozen=True)
class OfferFinder:
    price_lists: PriceLists
    images: Images
    network: Network
    placement: PlacementGroups

    def offers(self, config: Config, pool: Ec2Pool, region: str) -> list[Offer]:
        subnets = self.network.subnets(pool.subnets, pool.zones)
        known = read_prices(config.prices) if config.prices else self.price_lists.types()
        kinds = self._bootable(pool, select_types(pool, known, str(config.prices or region)), region)
        sold_in = self.price_lists.zones_by_type()
        if pool.placement_group and self.placement.is_cluster(pool.placement_group):
            kinds = [kind for kind in kinds if not is_burstable(kind.name)]
            subnets = self._in_one_zone(pool.placement_group, subnets, kinds)
        places = {
            kind: [subnet for subnet in subnets if subnet.zone in sold_in.get(kind.name, ())]
            for kind in kinds
        }
        places = {kind: found for kind, found in places.items() if found}
        if not places:
            zones = ", ".join(sorted({subnet.zone for subnet in subnets}))
            raise ProviderError(
                Fault.INVALID,
                f"pool {pool.name}: none of its instance types is sold in {zones}"
                f"{' for a placement group' if pool.placement_group else ''}. Add instance_types or zones.",
            )
        offers = within_max_price(pool, list(self._priced(pool, places, live=not config.prices)))
        return self._with_quotas(offers) if pool.market == SPOT_FIRST else offers

    def _with_quotas(self, offers: list[Offer]) -> list[Offer]:
        """Jobs that wait for spot rely on on-demand, and a refusal would tell them its quota too late."""
        vcpus = self.price_lists.on_demand_quotas({x.quota_group for x in offers if x.market == ON_DEMAND})
        return [
            replace(x, quota_vcpus=vcpus.get(x.quota_group)) if x.market == ON_DEMAND else x for x in offers
        ]

    def _bootable(self, pool: Ec2Pool, kinds: list[InstanceType], region: str) -> list[InstanceType]:
        with_driver = [kind for kind in kinds if not lacks_driver_for(pool, kind.name)]
        if not with_driver:
            raise ProviderError(
                Fault.INVALID,
                f"pool {pool.name}: the default GPU image has no driver for "
                f"{listing([kind.name for kind in kinds])}. "
                "Set image to one that has, or change instance_types.",
            )
        bootable = [kind for kind in with_driver if self.images.find(pool, kind.arch, kind.gpus > 0)]
        if not bootable:
            arches = " or ".join(sorted({kind.arch for kind in kinds}))
            raise ProviderError(
                Fault.INVALID,
                f"pool {pool.name}: its instance types are {arches}, but there is no such image "
                f"{pool.image or 'of Ubuntu'} in {region}. Change image or instance_types.",
            )
        return bootable

    def _in_one_zone(self, group: str, subnets: list[Subnet], kinds: Sequence[InstanceType]) -> list[Subnet]:
        """A cluster group lives in one zone: where its machines are, or else where most types are sold."""
        sold_in = self.price_lists.zones_by_type()
        types_in = Counter(zone for kind in kinds for zone in sold_in.get(kind.name, ()))
        occupied = self.placement.zone_of(group)
        best = min(subnets, key=lambda subnet: (subnet.zone != occupied, -types_in[subnet.zone], subnet.zone))
        return [subnet for subnet in subnets if subnet.zone == best.zone]

    def _priced(self, pool: Ec2Pool, places: dict[InstanceType, list[Subnet]], live: bool) -> Iterator[Offer]:
        on_demand = self.price_lists.on_demand_usd() if live else {}
        # No job of an on-demand pool can run on spot, so its history is not worth the calls.
        wants_spot = live and pool.market != ON_DEMAND
        spot = self.price_lists.spot_usd([kind.name for kind in places]) if wants_spot else {}
        estimates = {kind.name: kind.spot_usd for kind in built_in_prices()} if spot is None else {}
        for kind, subnets in places.items():
            image = self.images.find(pool, kind.arch, kind.gpus > 0)
            assert image
            for subnet in subnets:
                quoted = (spot or {}).get(kind.name, {}).get(subnet.zone)
                for market, usd in (
                    (ON_DEMAND, on_demand.get(kind.name) or kind.on_demand_usd),
                    (SPOT, quoted or kind.spot_usd or estimates.get(kind.name)),
                ):
                    if usd:
                        yield make_offer(pool, kind, market, usd, subnet.zone, subnet.id, image.root_gib)

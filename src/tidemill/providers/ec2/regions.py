"""Which regions a pool uses, and the check that none is given what belongs to another."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tidemill.config.value_types import BadValue
from tidemill.inputs.names import shown
from tidemill.providers.ec2.settings import Ec2Pool, is_in_region

_ZONE_ID = re.compile(r".+-az[0-9]+")
_REGIONAL_ID = re.compile(
    r"(ami|subnet|sg|snap|lt|cr|eni|h|pg)-[0-9a-f]+|arn:[\w\-]+:[\w\-]+:[a-z]+(-[a-z]+)+-[0-9]+:.*"
)


def place_in_regions(start: Ec2Pool, values: Mapping[str, Any]) -> Ec2Pool:
    """Lays checked values over the defaults or a base. A pool that is left with one region is a plain one."""
    values = dict(values)
    if "region" in values and "regions" in values:
        raise BadValue("the pool also has 'region'. Give one of the two.", "regions")
    own: dict[str, dict[str, Any]] = values.pop("regions", {})
    named = list(own) or ([values["region"]] if "region" in values else [])
    regions = tuple(named or start.regions or [str(start.region)])
    settings = {region: _inherited(start, region, values) | own.get(region, {}) for region in regions}
    pool = replace(start, **values, regions=settings)
    _check_zones(pool)
    used = list(pool.by_region)
    if len(used) < 2:
        # A single region takes any zone id, since only EC2 knows them all.
        return replace(pool.in_region((used or regions)[0]), zones=pool.zones)
    _check_shared_settings(pool, used)
    return replace(pool, region=used[0])


def _inherited(base: Ec2Pool, region: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """What the base sets for this region, unless the derived pool sets it."""
    settings = base.regions.get(region, {})
    return {key: value for key, value in settings.items() if key == "launch_overrides" or key not in values}


def _check_zones(pool: Ec2Pool) -> None:
    for zone in pool.zones:
        is_known = any(is_in_region(zone, region) for region in pool.regions)
        if not is_known and not (len(pool.regions) == 1 and _ZONE_ID.fullmatch(zone)):
            where = " or ".join(pool.regions)
            raise BadValue(
                f"{shown(zone)} is not in {where}. Give zones such as {next(iter(pool.regions))}a.", "zones"
            )


def _check_shared_settings(pool: Ec2Pool, regions: list[str]) -> None:
    if pool.efs:
        raise BadValue(
            "a file system is in one region, so jobs in the others would not see its files. "
            "Give this pool one region, or remove efs and share files through a bucket.",
            "efs",
        )
    for key in ("image", "subnets", "security_groups", "launch_overrides"):
        region_with: dict[str, str] = {}
        for region in regions:
            for name in _regional_ids(getattr(pool.by_region[region], key)):
                if (other := region_with.setdefault(name, region)) != region:
                    is_shared = name in _regional_ids(getattr(pool, key))
                    example = f"regions: {{{other}: {{{key}: ...}}, {region}: {{{key}: ...}}}}"
                    pattern = ", or name the image by a pattern" if key == "image" else ""
                    raise BadValue(
                        f"{shown(name)} is in one region only, but would be used in {other} and {region}. "
                        f"Give each its own, as in '{example}'{pattern}.",
                        key if is_shared else "regions",
                    )


def _regional_ids(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key != "TagSpecifications"]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _regional_ids(item)
    elif isinstance(value, str) and _REGIONAL_ID.fullmatch(value):
        yield value

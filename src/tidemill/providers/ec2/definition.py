"""How an EC2 pool is configured: its defaults, the checks that span several keys, and who may set what."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from tidemill.config.providers import ProviderDefinition
from tidemill.config.settings import Config
from tidemill.config.value_types import BadValue, record, spelling
from tidemill.inputs.names import fold, shown
from tidemill.model.errors import InputError
from tidemill.model.offers import Offer
from tidemill.providers.ec2.keys import CREDENTIALS, KEYS, REGION_LIST
from tidemill.providers.ec2.regions import place_in_regions
from tidemill.providers.ec2.settings import Ec2Pool, Ec2Site

# What a team server's user may choose. The account, network, role and limits stay the administrator's.
UNTRUSTED_KEYS = (
    *("image", "image_owner", "zones", "market", "disk", "user_data", "monitoring", "placement_group"),
    *("ssh_user", "efs", "launch_overrides"),
)
UNTRUSTED_OVERRIDES = ("BlockDeviceMappings",)
_FIRST_CONFIG = """\
# Tidemill rereads this file whenever it changes. `tidemill doctor` checks it against your account.
pools:
  cloud:
    provider: ec2
    {region}{profile}
    max_nodes: 4
    environment: auto                  # build each job's Python environment from its project's files
    market: on-demand                  # spot-first is much cheaper, for jobs that can be rerun
    idle_timeout: 5m                   # an idle machine waits this long for work
    keep_stopped: 1h                   # and is then kept stopped this long; its disk is still billed
    # instance_types: ["c6a.*", "g5.*"]  # default: the cheapest current types that fit the jobs
    # max_price: 2.50                  # dollars an hour, for one machine

# In dollars. At a daily or monthly cap, drain starts nothing new, and stop also ends running jobs.
budget:
  hourly_usd: 5
  daily_usd: 20
  monthly_usd: 100
  on_exceed: drain
"""


class Ec2Definition(ProviderDefinition):
    pool_type = Ec2Pool
    init_options = ("region", "profile")
    site_type = Ec2Site
    keys = KEYS
    private_keys = (CREDENTIALS,)
    foreign_key_hint = "An ec2 pool's machines are chosen with instance_types."

    def configure(self, start: Ec2Pool, values: dict[str, Any]) -> Ec2Pool:
        if "credentials" in values and not start.registered:
            raise BadValue(
                "keys do not belong in this file. Put them in an AWS profile, and name it with 'profile:'.",
                "credentials",
            )
        has_image = any(each.get("image") for each in (values, *values.get("regions", {}).values()))
        is_implied = "arch" not in values and (values.get("instance_types") or has_image)
        if values.get("arch") == "any" or is_implied:
            values["arch"] = None
        elif not start.base:
            values.setdefault("arch", "x86_64")
        values["launch_overrides"] = {**start.launch_overrides, **values.get("launch_overrides", {})}
        # Fixed at loading, so that a machine is always looked for in the region that it was launched in.
        if not (start.region or {"region", "regions"} & values.keys()):
            values["region"] = _usual_region(values.get("profile"))
            if not values["region"]:
                raise BadValue(
                    "'region' is missing, and your AWS settings name none. "
                    "Add one, such as 'region: us-east-1'."
                )
        pool = place_in_regions(start, values)
        if pool.profile and pool.credentials:
            raise BadValue("the pool also has a profile. Give one of the two.", "credentials")
        return pool

    def refuse_untrusted(self, settings: Mapping[str, Any]) -> str:
        allowed = {fold(key) for key in ("provider", "base", "zone", *UNTRUSTED_KEYS)}
        refused = [key for key, value in settings.items() if value is not None and fold(key) not in allowed]
        overrides = settings.get(spelling(settings, "launch_overrides")) or {}
        if refused := refused or [key for key in overrides if key not in UNTRUSTED_OVERRIDES]:
            return (
                f"Only an admin may set {shown(refused[0])} on a pool. You may set: "
                f"{', '.join(UNTRUSTED_KEYS)} (its {', '.join(UNTRUSTED_OVERRIDES)} only)."
            )
        if _keeps_a_volume(overrides.get("BlockDeviceMappings")):
            return "Only an admin may keep a volume after its machine. Remove DeleteOnTermination."
        return ""

    def first_config(self, options: Mapping[str, str]) -> str:
        try:
            profile = record(KEYS).read({"profile": options.get("profile")}).get("profile")
            regions = REGION_LIST.read_at("region", options.get("region", ()))
        except BadValue as problem:
            raise InputError(f"--{problem.path[0]}: {problem.message}") from None
        if not (regions := regions or tuple(filter(None, [_usual_region(profile)]))):
            raise InputError("Your AWS settings name no region. Give one: --region us-east-1")
        profile_line = f"\n    profile: {json.dumps(profile)}" if profile else ""
        region = f"regions: [{', '.join(regions)}]" if regions[1:] else f"region: {regions[0]}"
        return _FIRST_CONFIG.format(region=region, profile=profile_line)

    def estimate_offers(self, config: Config, pool: Ec2Pool) -> list[Offer]:
        from tidemill.providers.ec2.catalog.offers import offline_offers

        return offline_offers(config, pool)


def _usual_region(profile: str | None) -> str | None:
    if region := os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION"):
        return region
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        return str(Session(profile=profile).get_config_variable("region") or "")
    except BotoCoreError:
        return None


def _keeps_a_volume(mappings: object) -> bool:
    entries = mappings if isinstance(mappings, list) else []
    volumes = [entry.get("Ebs") for entry in entries if isinstance(entry, dict)]
    return any(isinstance(volume, dict) and not volume.get("DeleteOnTermination", True) for volume in volumes)


DEFINITION = Ec2Definition()

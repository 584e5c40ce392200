"""Set-up commands: init, doctor and iam-policy. None needs a controller."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from tidemill.cli.output import json_option, note, print_json, say
from tidemill.common.formatting import counted
from tidemill.config.home import Home
from tidemill.model.errors import InputError

if TYPE_CHECKING:
    from tidemill.config.settings import Config, PoolConfig
    from tidemill.providers.checks import Finding

_LOCAL_CONFIG = """\
# Tidemill rereads this file whenever it changes.
pools:
  here:
    provider: local
    max_nodes: 1
    # cpus: 4                          # default: all of this machine
    # memory: 8GiB
"""
_EC2_CONFIG = """\
# Tidemill rereads this file whenever it changes. `tidemill doctor` checks it against your account.
pools:
  cloud:
    provider: ec2
    region: {region}{profile}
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


@click.command()
@click.argument("provider", type=click.Choice(["ec2", "local"]), default="ec2")
@click.option("--region", help="The AWS region. Default: that of your AWS settings.")
@click.option("--profile", help="The AWS profile to use.")
@json_option
def init(provider: str, region: str | None, profile: str | None, as_json: bool) -> None:
    """Write a first config.yaml, with a small budget. An existing one is never overwritten.

    \b
    Example:
      tidemill init ec2 --region us-east-1
    """
    if provider == "local" and (region or profile):
        raise InputError("--region and --profile are for `tidemill init ec2`.")
    text = _LOCAL_CONFIG if provider == "local" else _ec2_config(region, profile)
    path = Home.from_env().ensure().config_file
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists already. Edit it, or move it away to start afresh.") from None
    except OSError as error:
        path.unlink(missing_ok=True)
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    if as_json:
        print_json({"path": str(path)})
    else:
        say(f"Wrote {path}")
        note("Next: `tidemill doctor` checks it, and `tidemill run -- COMMAND` runs a job.")


def _ec2_config(region: str | None, profile: str | None) -> str:
    from tidemill.config.kinds import Problem
    from tidemill.config.pools import build_pool

    try:
        pool = build_pool(
            "cloud", {"provider": "ec2", "region": region, "profile": profile}, {}, registered=False
        )
    except Problem as problem:
        if problem.path:  # the key, which the user typed as an option
            raise InputError(f"--{problem}") from None
        raise InputError("Your AWS settings name no region. Give one: --region us-east-1") from None
    profile_line = f"\n    profile: {json.dumps(pool.profile)}" if pool.profile else ""
    return _EC2_CONFIG.format(region=pool.region, profile=profile_line)


@click.command()
@click.option("--pool", "pool_name", metavar="NAME", help="Check only this pool.")
@click.option(
    "--launch",
    is_flag=True,
    help="Also run a job on each pool's cheapest machine, and on its cheapest with a GPU: some cents.",
)
@json_option
def doctor(pool_name: str | None, launch: bool, as_json: bool) -> None:
    """Check the config and the AWS account, and give each problem's cure. Exits 1 on an error.

    Without --launch, it makes and rents nothing.

    \b
    Examples:
      tidemill doctor
      tidemill doctor --launch
    """
    from tidemill.config.loader import load_config

    # The findings say what the provider would log.
    logging.getLogger("tidemill.providers").addHandler(logging.NullHandler())
    home = Home.from_env()
    config = load_config(home)
    if pool_name is not None and pool_name not in config.pools:
        raise InputError(f"There is no pool {pool_name!r}. The config has: {', '.join(config.pools)}.")
    pools = [
        pool for pool in config.pools.values() if pool.name == pool_name or not (pool_name or pool.registered)
    ]
    findings: list[Finding] = []
    for pool in pools:
        if not as_json:
            say(f"pool {pool.name}")
        for finding in _examine(home, config, pool, launch):
            findings.append(finding)
            if not as_json:
                say(f"  {finding.status:<8} {finding.check:<12} {finding.message}")
    errors, warnings = (
        sum(finding.status == status for finding in findings) for status in ("error", "warning")
    )
    if as_json:
        print_json({"ok": not errors, "findings": findings})
    else:
        say(f"{counted(errors, 'error')}, {counted(warnings, 'warning')}.")
    if errors:
        sys.exit(1)


def _examine(home: Home, config: Config, pool: PoolConfig, launch: bool) -> Iterator[Finding]:
    from tidemill.cli.aws_variables import describe_mismatch
    from tidemill.cli.commands.trial import try_launch
    from tidemill.controller.home.identity import read_home_id
    from tidemill.providers import open_provider
    from tidemill.providers.base import Owner
    from tidemill.providers.checks import ERROR, OK, WARNING, Finding
    from tidemill.providers.ec2.doctor.checks import PoolChecks

    owner = Owner(read_home_id(home) or "new", home.ensure().path)
    if pool.capabilities.is_controller_host:
        (offer,) = open_provider(pool.site, owner).offers(config, pool)
        yield Finding(pool.name, "this machine", OK, offer.capacity.describe())
        return
    if mismatch := describe_mismatch(home):
        yield Finding(pool.name, "controller", WARNING, mismatch)
    is_sound, checks = True, PoolChecks(config, pool, owner)
    for finding in checks.run():
        is_sound &= finding.status != ERROR
        yield finding
    if launch and is_sound:
        yield from try_launch(home, config, pool, checks)
    elif launch:
        yield Finding(pool.name, "launch", ERROR, "not tried. Mend the errors above first.")


@click.command("iam-policy")
@json_option
def iam_policy(as_json: bool) -> None:
    """Print the least IAM policy that the config's EC2 pools need. It is JSON with or without --json.

    It can change only what carries Tidemill's tag. Print it again after changing a pool.

    \b
    Example:
      tidemill iam-policy > policy.json
    """
    from tidemill.config.loader import load_config
    from tidemill.providers.ec2.iam import least_policy

    config = load_config(Home.from_env())
    pools = [pool for pool in config.pools.values() if not pool.capabilities.is_controller_host]
    if not pools:
        note(
            "The config has no EC2 pool, so this is for one as `tidemill init ec2` writes it, in any region."
        )
        from tidemill.config.settings import EC2, PoolConfig

        pools = [PoolConfig("cloud", EC2)]
    print_json(least_policy(pools, has_price_file=config.prices is not None))

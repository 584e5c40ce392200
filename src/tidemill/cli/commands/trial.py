"""`tidemill doctor --launch`: from a temporary home, a job on each host or each kind of rented machine."""

from __future__ import annotations

import contextlib
import json
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tidemill.cli.output import note
from tidemill.client.client import Client
from tidemill.client.job import Job
from tidemill.common.formatting import dollars, duration
from tidemill.common.waiting import polls
from tidemill.config.home import Home
from tidemill.config.settings import Config, PoolConfig
from tidemill.inputs.names import fold
from tidemill.inputs.yaml_text import read_yaml
from tidemill.model.errors import TidemillError
from tidemill.model.spec import DEFAULT_QUEUE
from tidemill.providers.checks import ERROR, OK, WARNING, Finding, PoolChecks

# On top of the pool's own times for booting and setup.
MAX_EXTRA_WAIT_S = 120
POLL_S = 1.0
# `environment: auto` would install all that is installed here.
_ONE_PLAIN_NODE = {"min_nodes": 0, "max_nodes": 1, "environment": "none"}


def try_launch(home: Home, config: Config, pool: PoolConfig, checks: PoolChecks) -> Iterator[Finding]:
    """Without GPUs and then with, as their images differ. The home's own machines are not touched."""
    cap = config.budget.fleet.hourly_usd
    groups = {
        has_gpus: offers
        for has_gpus in (False, True)
        if (offers := [one for one in checks.offers if bool(one.capacity.milligpus) == has_gpus])
    }
    is_tried = False
    for has_gpus, offers in groups.items():
        check = "GPU launch" if has_gpus and len(groups) > 1 else "launch"
        within_quota = list(filter(checks.is_within_quota, offers))
        allowed = [one for one in within_quota if cap is None or one.hourly_usd <= cap]
        if not allowed:
            limit = "budget.hourly_usd" if within_quota else "the account's vCPU quota"
            status = ERROR if not is_tried and has_gpus == max(groups) else WARNING
            kind = "with" if has_gpus else "without"
            yield Finding(
                pool.name, check, status, f"not tried: {limit} allows no type {kind} GPUs. Raise it."
            )
            continue
        is_tried = True
        settings = _trial_config(home, config, pool, _ONE_PLAIN_NODE | checks.trial_settings(allowed))
        note(f"renting a {'GPU ' if has_gpus else ''}machine in {checks.place}; this takes a few minutes")
        findings = _try_one(settings, pool, check, has_gpus, checks.cleaned_up)
        yield from findings
        if any(finding.status == ERROR for finding in findings):
            return


def try_hosts(home: Home, config: Config, pool: PoolConfig, checks: PoolChecks) -> Iterator[Finding]:
    """Those that passed the checks. No GPU is taken, as the home's own jobs may have them all."""
    for offer in checks.offers:
        settings = _trial_config(home, config, pool, _ONE_PLAIN_NODE | checks.trial_settings([offer]))
        launch, clean_up = _try_one(settings, pool, "launch", False, "")
        yield launch if launch.status == OK else replace(launch, message=f"{offer.host}: {launch.message}")
        if clean_up.status != OK:
            yield clean_up


def _try_one(
    settings: dict[str, Any], pool: PoolConfig, check: str, has_gpus: bool, cleaned_up: str
) -> list[Finding]:
    folder = Path(tempfile.mkdtemp(prefix="tidemill-trial-"))
    trial_home = Home(folder / "home").ensure()
    trial_home.config_file.write_text(json.dumps(settings, indent=1, ensure_ascii=False), encoding="utf-8")
    with Client(trial_home) as client:
        try:
            launch = Finding(pool.name, check, OK, _run_job(client, pool, folder, has_gpus))
        except (TidemillError, OSError) as error:
            launch = Finding(pool.name, check, ERROR, str(error))
        finally:
            # Also after Ctrl-C.
            if problem := _tear_down(client, trial_home):
                note(problem)
            else:
                shutil.rmtree(folder, ignore_errors=True)
    return [launch, Finding(pool.name, "clean-up", ERROR if problem else OK, problem or cleaned_up)]


def _trial_config(home: Home, config: Config, pool: PoolConfig, changes: dict[str, Any]) -> dict[str, Any]:
    sections = {fold(key): value for key, value in read_yaml(home.config_file).data.items()}
    written = sections["pools"]
    if pool.name not in written:
        raise TidemillError(f"pool {pool.name} is not in config.yaml, so --launch cannot try it.")
    pools = {pool.base: _changed(written[pool.base], {"min_nodes": 0})} if pool.base else {}
    pools[pool.name] = _changed(written[pool.name], changes)
    prices = {"prices": str(config.prices)} if config.prices else {}
    return {"pools": pools, "queues": {DEFAULT_QUEUE: [pool.name]}, **prices}


def _changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    # Some keys also have a singular.
    changed = {fold(name) for key in changes for name in (key, key.removesuffix("s"))}
    return {key: value for key, value in settings.items() if fold(key) not in changed} | changes


def _run_job(client: Client, pool: PoolConfig, folder: Path, has_gpus: bool) -> str:
    word, workdir, began_at = secrets.token_hex(8), folder / "work", time.monotonic()
    workdir.mkdir()
    (workdir / "sent").write_text(word)
    line = "nvidia-smi -L && cat sent | tee returned" if has_gpus else "cat sent | tee returned"
    job = client.submit(line, workdir=workdir, cpus=0.5, memory="128MiB", gpus=int(has_gpus))
    _wait(client, job, pool)
    if job.state != "succeeded":
        raise TidemillError(f"the job {job.state}: {job.reason}")
    job.fetch(workdir)
    if word not in job.logs() or (workdir / "returned").read_text() != word:
        raise TidemillError("the job ran, but its log or its output came back wrong.")
    took = duration(time.monotonic() - began_at)
    if pool.capabilities.has_hosts:
        return f"{client.nodes()[0].host} ran a job and returned its output in {took}"
    types = ", ".join(node.instance_type for node in client.nodes())
    cost = dollars(client.cost().total_usd)
    job_kind = "a job that saw its GPU" if has_gpus else "a job"
    return f"{types} ran {job_kind} and returned its output in {took}, for {cost}"


def _wait(client: Client, job: Job, pool: PoolConfig) -> None:
    """A rented machine that fails is replaced, but a host's first problem is the answer."""
    timeout_s = pool.boot_timeout_s + (pool.setup_timeout_s if pool.setup else 0) + MAX_EXTRA_WAIT_S
    for _ in polls(timeout_s, POLL_S):
        with contextlib.suppress(TimeoutError):
            job.wait(POLL_S)
            return
        if pool.capabilities.has_hosts and (problem := client.status().pools[0].problem):
            raise TidemillError(problem)
    raise TidemillError(
        f"The job is still {job.state} after {duration(timeout_s)}. {job.reason or ''}".strip()
    )


def _tear_down(client: Client, trial_home: Home) -> str:
    """Returns the problem, if there is one."""
    try:
        doubts = "; ".join(client.down().unconfirmed)
    except TidemillError as error:
        doubts = str(error)
    return doubts and f"not confirmed: {doubts}. Run `TIDEMILL_HOME={trial_home.path} tidemill down --yes`."

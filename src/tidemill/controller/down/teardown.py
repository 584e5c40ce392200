"""`down`: with a controller or without, and whatever has become of the config and the store."""

from __future__ import annotations

import contextlib
import logging
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tidemill.config.home import Home
from tidemill.config.loader import load_config
from tidemill.config.providers import HOST_SITE, PROVIDERS
from tidemill.config.settings import SiteConfig
from tidemill.controller.down.down_progress import DownProgress
from tidemill.controller.down.sweeping import Leads, Swept, sweep
from tidemill.controller.home import home_disk, identity, sites
from tidemill.controller.home.lock import HomeLock
from tidemill.controller.home.ownership import own_identity
from tidemill.controller.stepper import load_core
from tidemill.core import events
from tidemill.core.step import Core
from tidemill.core.timings import Timings
from tidemill.model.errors import InputError, StoreError
from tidemill.model.policy import Policy
from tidemill.model.reasons import Why
from tidemill.providers.base import Owner, open_provider, provider_type
from tidemill.schema.views import DownReport
from tidemill.store.store import Store

log = logging.getLogger(__name__)

MAX_SITES_AT_ONCE = 8
SWEEP_STEP = "asking the providers for this home's machines, groups and keys"


def tear_down(
    home: Home, home_id: str | None = None, regions: Sequence[str] = (), progress: DownProgress | None = None
) -> DownReport:
    """With another home's id, ends that home's machines and leaves this home as it is."""
    progress = progress or DownProgress()
    progress.step = SWEEP_STEP
    if home_id and home_id != _own_id(home):
        return _tear_down_other(home, home_id, regions, progress)
    if not home.path.is_dir():
        return DownReport()
    lock = HomeLock(home)
    lock.seize()
    try:
        home_disk.release_reserve_if_full(home)
        return _tear_down_own(home, regions, progress)
    finally:
        lock.release()


def leads_from(core: Core, store: Store) -> dict[str, Leads]:
    leads = {}
    for site in core.queries.sites:
        nodes = [node for node in core.queries.nodes.values() if node.site == site and node.instance_id]
        visible_at = {node.instance_id: node.created_at + Timings.visibility_s for node in nodes}
        launches = core.queries.unsettled_launches(site)
        sent = {each: parameters for each in launches if (parameters := store.launch_parameters(each))}
        leads[site] = Leads(visible_at, sent)
    return leads


def sweep_all(
    owner: Owner,
    where: Mapping[str, SiteConfig],
    leads: Mapping[str, Leads],
    configured: Mapping[str, SiteConfig],
    progress: DownProgress,
) -> dict[str, Swept]:
    """Also wherever the store has machines, should the list of sites have been lost."""
    missed = [key for key, lead in leads.items() if key not in where and (lead.expected or lead.unanswered)]
    known = {HOST_SITE.key: HOST_SITE, **configured}
    where = {**where, **{key: known[key] for key in missed if key in known}}
    cure = "its pool is no longer in the config. Put it back, or name its region with --region."
    unreachable = {key: Swept(unconfirmed=[f"{key}: {cure}"]) for key in missed if key not in known}

    def sweep_one(site: SiteConfig) -> Swept:
        return sweep(
            site.key,
            open_provider(site, owner),
            leads.get(site.key) or Leads(),
            Timings.visibility_s,
            progress,
        )

    with ThreadPoolExecutor(MAX_SITES_AT_ONCE) as threads:
        return {**unreachable, **dict(zip(where, threads.map(sweep_one, where.values()), strict=True))}


def record(home: Home, core: Core, store: Store, swept: Mapping[str, Swept]) -> list[str]:
    """Writes down what was confirmed, and returns a doubt if the `down` itself may not last.

    A site that no launch was ever sent to has nothing to confirm.
    """
    cleared = [
        events.SiteCleared(key, Why.DOWN(), found.off_at, found.started_at, found.listed_at)
        for key in core.queries.sites
        if (found := swept.get(key, Swept(machines_are_gone=True))).machines_are_gone
    ]
    if _commit(core, store, [*cleared, events.DownAsked()]):
        _forget_sites(home, {key for key, result in swept.items() if not result.unconfirmed})
        return []
    return _doubts_about_lasting(home)


def _doubts_about_lasting(home: Home) -> list[str]:
    cure = "so the cancelled jobs may come back. Free some space on that disk, or mend its permissions."
    return [] if home_disk.is_marked_down(home) else [f"nothing can be written in {home.path}, {cure}"]


def report_of(swept: Mapping[str, Swept], cancelled_jobs: int = 0, doubts: Sequence[str] = ()) -> DownReport:
    # Two sites may lead to one account, and so to the same machines.
    rented = sorted(
        {each for key, result in swept.items() if key != HOST_SITE.key for each in result.terminated}
    )
    unconfirmed = [each for result in swept.values() for each in result.unconfirmed]
    return DownReport(cancelled_jobs, rented, [*unconfirmed, *doubts])


def _commit(core: Core, store: Store, happened: Sequence[events.Event]) -> bool:
    """Neither a full disk nor a bug may keep machines alive."""
    try:
        store.commit(core.step(happened, time.time()).changes)
    except Exception as error:
        log.warning("The machines are dealt with, but that cannot be recorded: %s", error)
        return False
    return True


def _forget_sites(home: Home, empty: set[str]) -> None:
    """Those that have left the config. Their credentials may go next, and every `down` would then fail."""
    with contextlib.suppress(StoreError):
        used = sites.used_sites(home)
        if unwanted := (empty & used.keys()) - {HOST_SITE.key, *_configured_sites(home)}:
            sites.save_sites(home, {key: site for key, site in used.items() if key not in unwanted})


def _own_id(home: Home) -> str | None:
    with contextlib.suppress(StoreError):
        return identity.read_home_id(home)
    return None


def _tear_down_own(home: Home, regions: Sequence[str], progress: DownProgress) -> DownReport:
    if identity.read_identity(home) is None and not sites.used_sites(home):
        home_disk.mark_down(home)
        return DownReport()
    with contextlib.ExitStack() as stack:
        store = core = None
        leads: dict[str, Leads] = {}
        cancelled_jobs = 0
        try:
            store = Store(home.store_file)
            stack.callback(store.close)
            own_identity(home, store)
            core = load_core(home, store, Policy())
            leads, cancelled_jobs = leads_from(core, store), len(core.queries.jobs)
            # First, or after a Ctrl-C the next controller would rent new machines for the same jobs.
            home_disk.mark_down(home)
            if not _commit(core, store, [events.DownAsked()]):
                core = load_core(home, store, Policy())  # its memory is ahead of the disk
        except StoreError as error:
            log.warning("Going by the machines' tags alone. %s", error)
            store = core = None
            home_disk.mark_down(home)
        owner = Owner(own_identity(home, store).home_id, home.path)
        where = {**_sites_to_clear(home), **(_sites_to_search(home, regions) if regions else {})}
        swept = sweep_all(owner, where, leads, _configured_sites(home), progress)
        doubts = record(home, core, store, swept) if core and store else _doubts_about_lasting(home)
        return report_of(swept, cancelled_jobs, doubts)


def _sites_to_clear(home: Home) -> dict[str, SiteConfig]:
    configured = _configured_sites(home)
    try:
        return {key: configured.get(key, site) for key, site in sites.used_sites(home).items()}
    except StoreError:
        return {**configured, HOST_SITE.key: HOST_SITE}


def _configured_sites(home: Home) -> dict[str, SiteConfig]:
    try:
        return {
            pool.site.key: pool.site
            for pool in load_config(home).pools.values()
            if not pool.capabilities.is_controller_host
        }
    except InputError:
        return {}


def _sites_to_search(home: Home, regions: Sequence[str]) -> dict[str, SiteConfig]:
    configured = _configured_sites(home).values()
    return {
        site.key: site
        for name in PROVIDERS
        for site in provider_type(name).sites_to_search(
            [s for s in configured if s.provider == name], regions
        )
    }


def _tear_down_other(home: Home, home_id: str, regions: Sequence[str], progress: DownProgress) -> DownReport:
    if not home_id.isalnum():
        raise InputError(
            f"{home_id!r} is not a home id. `tidemill doctor` lists the homes that have machines."
        )
    with tempfile.TemporaryDirectory() as folder:
        return report_of(
            sweep_all(Owner(home_id, Path(folder)), _sites_to_search(home, regions), {}, {}, progress)
        )

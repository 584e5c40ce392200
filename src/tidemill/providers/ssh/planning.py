"""The hosts as `plan` and `simulate` take them: all in working order, and of a size that is known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tidemill.common.formatting import some_of
from tidemill.config.home import Home
from tidemill.model.errors import InputError
from tidemill.model.offers import Offer
from tidemill.providers.ssh.definition import SshPool
from tidemill.providers.ssh.facts import FactsCache, offer_of
from tidemill.providers.ssh.probes import Probes


def planning_offers(pool: SshPool, note: Callable[[str], None]) -> list[Offer]:
    """A host is asked only if it never was, and its entry lacks its size. So one may be made up."""
    home = Home.from_env().path
    facts = {host: FactsCache(home).read(pool.login(host)) for host in pool.hosts_in_use}
    if unknown := [host for host in facts if not (facts[host] or (host.cpus and host.memory_bytes))]:
        note(f"Connecting to {some_of([host.name for host in unknown])}, to find the size.")
    for host, probe in Probes(home).start(pool, unknown).items():
        probe.thread.join()
        facts[host], problem = probe.answer
        if facts[host] is None:
            raise InputError(
                f"The size of {host.name} is not known, and {problem}. To plan without reaching it, give its "
                f"size in `hosts`, as in {{host: {host.name}, cpus: 16, memory: 64GiB, gpus: 2}}."
            )
    if unasked := [host.name for host in facts if facts[host] is None and host.gpus is None]:
        note(f"Taken to have no GPUs, as `gpus` is not given and no connection was made: {some_of(unasked)}.")
    offers = [offer_of(host, found) for host, found in facts.items()]
    for offer in (each for each in offers if each.problem):
        note(f"{offer.host} is taken to work, although it did not when it was last asked: {offer.problem}.")
    return [replace(offer, problem="") for offer in offers]

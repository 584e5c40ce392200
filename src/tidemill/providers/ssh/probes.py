"""Asks hosts what they have, all at once, and keeps a slow or dead one from holding up the rest."""

from __future__ import annotations

import json
import shlex
import threading
import time
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from tidemill.common.records import from_peer
from tidemill.common.waiting import polls
from tidemill.links.openssh.agent_scripts import OPTIONS, find_python
from tidemill.links.openssh.failures import SshError
from tidemill.links.openssh.remote_script import quote_path, run_script
from tidemill.model.logins import SshLogin
from tidemill.providers.ssh.definition import SshPool
from tidemill.providers.ssh.facts import FactsCache, HostFacts, offer_of
from tidemill.providers.ssh.hosts import Host

PROBE_TIMEOUT_S = 40.0
FRESH_S = 600.0  # a host that is fit for use is not asked again for this long
WAIT_S = 15.0  # while no host is fit for use
BRIEF_WAIT_S = 2.0
POLL_S = 0.1
_SCRIPT = """
facts=$("$python" {options} -c {program} {directory} </dev/null 2>&1) ||
    fail "it could not be examined ($(printf '%s' "$facts" | tail -n 1))"
reply facts "$(printf '%s' "$facts" | tail -n 1)"
"""


class Question(NamedTuple):
    login: SshLogin
    directory: str
    python: str


class Answer(NamedTuple):
    facts: HostFacts | None  # with a problem that may pass by itself, the last that are known
    problem: str = ""


AWAITED = Answer(None, "its first login is still under way. Try again in a minute")


class Probe:
    """One question, asked in a thread of its own."""

    def __init__(self, question: Question, cache: FactsCache, meanwhile: Answer | None = None) -> None:
        known = cache.read(question.login)
        self.answer = meanwhile or (Answer(known) if known else AWAITED)
        self.began_at = time.monotonic()
        self.thread = threading.Thread(target=self._ask, args=[question, cache], daemon=True)
        self.thread.start()

    def _ask(self, question: Question, cache: FactsCache) -> None:
        program = files(__package__).joinpath("describe_host.py").read_text(encoding="utf-8")
        script = find_python(question.python) + _SCRIPT.format(
            options=OPTIONS, program=shlex.quote(program), directory=quote_path(question.directory)
        )
        try:
            facts = from_peer(HostFacts, json.loads(run_script(question.login, script, PROBE_TIMEOUT_S).text))
        except OSError as error:
            has_refused = isinstance(error, SshError) and error.is_refusal
            self.answer = Answer(None if has_refused else cache.read(question.login), str(error))
        except ValueError:
            self.answer = Answer(None, "its Python gave no usable answer. Set the pool's `python`")
        else:
            cache.write(question.login, facts)
            self.answer = Answer(facts)


class Probes:
    def __init__(self, home: Path) -> None:
        self._cache = FactsCache(home)
        self._latest: dict[Question, Probe] = {}
        self._lock = threading.Lock()

    def start(self, pool: SshPool, hosts: Sequence[Host]) -> dict[Host, Probe]:
        with self._lock:
            # Calls come quickly while an answer is awaited, and a host may ban logins that keep failing.
            earlier = [self._latest.get(_question(pool, host)) for host in hosts]
            may_repeat = not any(x and x.answer is AWAITED and x.thread.is_alive() for x in earlier)
            return {host: self._probe(host, _question(pool, host), may_repeat) for host in hosts}

    def _probe(self, host: Host, question: Question, may_repeat: bool) -> Probe:
        last = self._latest.get(question)
        if last and (not may_repeat or last.thread.is_alive() or self._is_fresh(host, question, last)):
            return last
        self._latest[question] = Probe(question, self._cache, last.answer if last else None)
        return self._latest[question]

    def _is_fresh(self, host: Host, question: Question, probe: Probe) -> bool:
        """The cache differs once `doctor` has found something else."""
        is_current = self._cache.read(question.login) == probe.answer.facts
        return is_current and _is_fit(host, probe) and _age_s(probe) < FRESH_S

    def known_facts(self, pool: SshPool, host: Host) -> HostFacts | None:
        probe = self._latest.get(_question(pool, host))
        return probe.answer.facts if probe else self._cache.read(pool.login(host))

    def answers(self, pool: SshPool) -> dict[Host, Answer]:
        """A host that is too slow keeps its former answer, and the next call has its new one."""
        probes = self.start(pool, pool.hosts_in_use)
        for probe in probes.values():
            probe.thread.join(max(0.0, BRIEF_WAIT_S - _age_s(probe)))
        for _ in polls(WAIT_S, POLL_S):
            is_any_fit = any(_is_fit(*each) for each in probes.items())
            if is_any_fit or not any(probe.thread.is_alive() for probe in probes.values()):
                break
        return {host: probe.answer for host, probe in probes.items()}


def _question(pool: SshPool, host: Host) -> Question:
    return Question(pool.login(host), pool.directory, pool.python)


def _is_fit(host: Host, probe: Probe) -> bool:
    return not offer_of(host, *probe.answer).problem


def _age_s(probe: Probe) -> float:
    return time.monotonic() - probe.began_at

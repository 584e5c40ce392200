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
from tidemill.links.openssh.agent_scripts import OPTIONS, find_python
from tidemill.links.openssh.failures import SshError
from tidemill.links.openssh.remote_script import quote_path, run_script
from tidemill.model.logins import SshLogin
from tidemill.providers.ssh.definition import SshPool
from tidemill.providers.ssh.facts import FactsCache, HostFacts, offer_of
from tidemill.providers.ssh.hosts import Host

PROBE_TIMEOUT_S = 40.0
FRESH_S = 600.0  # a host that is fit for use is not asked again for this long
WAIT_S = 15.0  # for a host that was not asked before, or while no other is fit for use
BRIEF_WAIT_S = 2.0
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


class Probe:
    """One question, asked in a thread of its own."""

    def __init__(self, question: Question, cache: FactsCache, meanwhile: Answer | None = None) -> None:
        known = cache.read(question.login)
        self.answer = meanwhile or Answer(known, "" if known else "it has not answered yet")
        self.is_first = not (meanwhile or known)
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
            return {host: self._probe(pool, host) for host in hosts}

    def _probe(self, pool: SshPool, host: Host) -> Probe:
        question = Question(pool.login(host), pool.directory, pool.python)
        last = self._latest.get(question)
        if last and (last.thread.is_alive() or self._is_fresh(host, question, last)):
            return last
        self._latest[question] = Probe(question, self._cache, last.answer if last else None)
        return self._latest[question]

    def _is_fresh(self, host: Host, question: Question, probe: Probe) -> bool:
        """The cache differs once `doctor` has found something else."""
        is_current = self._cache.read(question.login) == probe.answer.facts
        return is_current and _is_fit(host, probe) and _age_s(probe) < FRESH_S

    def known_facts(self, pool: SshPool, host: Host) -> HostFacts | None:
        probe = self._latest.get(Question(pool.login(host), pool.directory, pool.python))
        return probe.answer.facts if probe else self._cache.read(pool.login(host))

    def answers(self, pool: SshPool) -> dict[Host, Answer]:
        """A host that is too slow keeps its former answer, and the next call has its new one."""
        probes = self.start(pool, pool.hosts_in_use)
        for probe in probes.values():
            probe.thread.join(max(0.0, (WAIT_S if probe.is_first else BRIEF_WAIT_S) - _age_s(probe)))
        for probe in probes.values():
            if not any(_is_fit(*each) for each in probes.items()):
                probe.thread.join(max(0.0, WAIT_S - _age_s(probe)))
        return {host: probe.answer for host, probe in probes.items()}


def _is_fit(host: Host, probe: Probe) -> bool:
    return not offer_of(host, *probe.answer).problem


def _age_s(probe: Probe) -> float:
    return time.monotonic() - probe.began_at

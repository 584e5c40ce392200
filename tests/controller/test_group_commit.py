"""Short local jobs share a sync of the store, and a power cut may erase whatever that has not covered."""

import sqlite3
from collections import Counter

import pytest

from tests.simulation.controller.links import SimulatedLink
from tests.simulation.harness import SITE, Simulation, job, policy_of, pool_policy
from tidemill.controller.group_commit import SYNC_WITHIN_S
from tidemill.model.errors import StoreError
from tidemill.model.jobs import AttemptKey, split_id
from tidemill.model.restores import SKIPPED_NUMBERS
from tidemill.protocol.messages import Release, Start
from tidemill.providers.local.definition import LOCAL

MEMBERS = 40
HERE = pool_policy("here", LOCAL, LOCAL, max_nodes=1)


class Disk:
    """Keeps what a power cut would leave of the simulation's store, and sees what agents are told."""

    def __init__(self, sim, monkeypatch):
        self._sim, store = sim, sim.controller.store
        self._left = sqlite3.connect(":memory:")
        self.unsynced_since = None
        self.commits, self.longest_unsynced_s = Counter(), 0.0
        self.ahead_of_disk, self.released = Counter(), set()
        self.failure = None
        commit, send = store.commit, SimulatedLink.send

        def watched_commit(changes, *arguments, sync=True):
            commit(changes, *arguments, sync=sync)
            if changes:
                self.commits["synced" if sync else "unsynced"] += 1
                if sync:
                    self._save()
                else:
                    self.unsynced_since = self.unsynced_since or sim.clock.now

        def watched_sync():
            if self.unsynced_since and self.failure:
                failure, self.failure = self.failure, None
                raise failure
            self._save()

        self._save()
        store.commit, store.database.sync = watched_commit, watched_sync
        monkeypatch.setattr(SimulatedLink, "send", lambda link, x: (self._note(link, x), send(link, x)))

    def _save(self):
        if self.unsynced_since:
            self.longest_unsynced_s = max(self.longest_unsynced_s, self._sim.clock.now - self.unsynced_since)
        self.unsynced_since = None
        self._sim.controller.store.database._connection.backup(self._left)

    def _row(self, key):
        sql = "SELECT outcome FROM attempts WHERE number = ? AND member = ? AND attempt = ?"
        number, member = split_id(key.job_id)
        return self._left.execute(sql, [number, member or 0, key.attempt]).fetchone()

    def _note(self, link, message):
        if isinstance(message, (Start, Release)):
            row = self._row(message.key)
            if isinstance(message, Release) and row:
                self.released.add(message.key)
            if isinstance(message, Start) and not row:
                self.ahead_of_disk[f"start on {link.instance.id.partition('-')[0]}"] += 1
            elif isinstance(message, Release) and row and not row[0]:
                self.ahead_of_disk["release"] += 1

    def erasable_spawns(self):
        return [key for key in self._sim.spawns if not self._row(key)]

    def roll_back(self, restart_after_s):
        controller = self._sim.controller
        controller.end_process()
        self._left.backup(controller.store.database._connection)
        self.unsynced_since = None
        self._sim.forget_history()
        self._sim.clock.after(restart_after_s, controller.start)

    def cut_power(self):
        self.roll_back(restart_after_s=30)
        for instance in self._sim.host.alive.values():
            instance.agent.lose_power()


def start_array(monkeypatch, *pools, seed=0, seconds=0.01):
    sim = Simulation(policy_of(*pools), types=["c.medium"], seed=seed)
    disk = Disk(sim, monkeypatch)
    sim.submit(job(seconds, array=MEMBERS, cpus=2))
    return sim, disk


def test_only_a_start_on_this_machine_goes_out_ahead_of_the_disk(monkeypatch):
    sim, disk = start_array(monkeypatch, HERE)
    assert sim.finish() == {"succeeded": MEMBERS}
    assert disk.ahead_of_disk == {"start on local": MEMBERS - 4}  # the first four follow no ending
    assert len(disk.released) == MEMBERS
    assert disk.longest_unsynced_s == pytest.approx(SYNC_WITHIN_S, abs=0.005)


def test_a_start_on_another_machine_is_synced_first(monkeypatch):
    sim, disk = start_array(monkeypatch, pool_policy("pool", SITE, max_nodes=1))
    assert sim.finish() == {"succeeded": MEMBERS}
    assert (disk.ahead_of_disk, disk.commits["unsynced"]) == ({}, 0)


def test_what_a_user_asks_for_is_synced_with_all_that_came_before(monkeypatch):
    sim, disk = start_array(monkeypatch, HERE)
    assert sim.run(60, lambda: disk.unsynced_since)
    sim.submit(job())
    assert disk.unsynced_since is None


@pytest.mark.parametrize("seed", range(12))
def test_a_power_cut_loses_no_job_and_repeats_none_that_was_released(monkeypatch, seed):
    sim, disk = start_array(monkeypatch, HERE, seed=seed)
    (last,) = sim.submit(job(0.01, after=("1",)))
    assert sim.run(60, lambda: disk.commits["unsynced"] > 2 * seed and disk.unsynced_since)
    released = {key.job_id for key in disk.released}
    disk.cut_power()
    assert sim.finish() == {"succeeded": MEMBERS + 1}
    assert released.isdisjoint(key.job_id for key in sim.spawns)
    assert sim.started_at(last) == max(at for _, at in sim.spawns.values())


def test_a_power_cut_is_no_restore_so_no_job_waits_for_a_cloud_that_is_out_of_reach(monkeypatch):
    sim, disk = start_array(monkeypatch, HERE, pool_policy("pool", SITE, max_nodes=0))
    assert sim.run(60, disk.erasable_spawns)
    disk.cut_power()
    sim.controller.online = False
    assert sim.run(120, lambda: sim.controller.is_up and not sim.state.jobs)
    assert sim.submit(job()) == ["2"]


def test_a_node_does_not_speak_for_an_attempt_of_the_same_name_on_another(monkeypatch):
    sim, _ = start_array(monkeypatch, pool_policy("here", LOCAL, LOCAL, max_nodes=2))
    assert sim.run(60, lambda: len(sim.endings) > MEMBERS // 2)
    assert any(job.id != "1.0" and job.attempts for job in sim.state.jobs.values())
    assert "1.0" not in sim.state.jobs  # so both the core and the store are asked
    assert len(sim.controller.links) == 2
    for link in sim.controller.links:
        for key, (instance, _) in sim.spawns.items():
            assert link._listener.ran_elsewhere(key) == (instance is not link.instance)
        assert not link._listener.ran_elsewhere(AttemptKey("1.0", 2, 0))


def test_a_later_attempt_that_still_runs_is_not_put_down_to_a_power_cut(monkeypatch):
    sim, disk = start_array(monkeypatch, HERE, seconds=5)
    assert sim.run(60, disk.erasable_spawns)
    disk.roll_back(restart_after_s=0.1)
    assert sim.finish() == {"succeeded": MEMBERS}
    assert int(sim.submit(job())[0]) > SKIPPED_NUMBERS


def test_after_a_failed_sync_the_endings_are_released_only_once_one_has_worked(monkeypatch):
    sim, disk = start_array(monkeypatch, HERE)
    assert sim.run(60, lambda: disk.unsynced_since)
    disk.failure = StoreError("the disk is broken")
    assert sim.run(1, lambda: not disk.failure)
    assert sim.controller.stepper.context.problems == {"store": "the disk is broken"}
    sim.run(10)
    sim.submit(job())
    assert sim.finish() == {"succeeded": MEMBERS + 1}
    assert ("release" not in disk.ahead_of_disk, len(sim.spawns)) == (True, MEMBERS + 1)

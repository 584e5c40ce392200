"""A node's wanted power, observed power and link: how listings change them, and what format 1 becomes."""

import ast
import json
import sqlite3
from contextlib import closing
from dataclasses import fields
from pathlib import Path

import pytest

import tidemill.core
from tests.simulation.clock import START_S
from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tidemill.core import effects, events
from tidemill.core.nodes import fleet
from tidemill.core.step import Core
from tidemill.model.machines import Failure, Fault, Machine, MachineState
from tidemill.model.nodes import LinkState, NodeRecord, NodeState, ObservedPower, WantedPower
from tidemill.store.store import Store

FORMAT_1 = Path(__file__).parents[1] / "store/fixtures/version-1.sql"
RUNNING, STOPPING, STOPPED = MachineState.RUNNING, MachineState.STOPPING, MachineState.STOPPED


class OneNode:
    """A core with one node, which then hears only what the test tells it."""

    def __init__(self, job_s):
        sim = Simulation(policy_of(idle_timeout_s=200, keep_stopped_s=HOUR_S), ["c.small"])
        sim.submit(job(job_s))
        sim.until_running()
        sim.run(100)
        self.core, self.now = sim.controller.core, sim.controller.now
        (self.node,) = self.core.state.nodes.values()

    def tell(self, *happened, after_s=1):
        """Returns the calls that follow."""
        self.now += after_s
        step = self.core.step(happened, self.now)
        self.core.validate(step)
        return [effect.action for effect in step.effects if isinstance(effect, effects.Power)]

    def listed(self, state, after_s=1, **times):
        node = self.node
        machine = Machine(
            node.instance_id, state, node.launch_id, node.address, node.private_address, **times
        )
        return self.tell(events.Listed(SITE, self.now + after_s, [machine]), after_s=after_s)

    def accept(self, action):
        self.tell(events.PowerAnswered(SITE, action, [self.node.instance_id]))


@pytest.fixture
def busy():
    return OneNode(HOUR_S)


@pytest.fixture
def stopping():
    """It was idle, and the provider has accepted its stop."""
    one = OneNode(5)
    assert one.tell(after_s=200) == ["stop"]
    one.accept("stop")
    return one


def test_no_listing_stops_a_node_whose_agent_answers(busy):
    assert busy.listed(STOPPED, after_s=600) == []
    assert (busy.node.observed, busy.node.state) == (ObservedPower.RUNNING, NodeState.READY)


@pytest.mark.parametrize("then", [RUNNING, STOPPED])
def test_a_silent_node_that_is_listed_as_stopping_is_started_again_and_never_stopped(busy, then):
    busy.tell(events.LinkLost(busy.node.id))
    assert busy.listed(STOPPING) == []
    assert (busy.node.wanted, busy.node.link) == (WantedPower.UNDECIDED, LinkState.CLOSED)
    assert busy.node.state is NodeState.STOPPING
    assert busy.listed(then, after_s=60) == ["start"]
    assert (busy.node.state, len(busy.node.slots)) == (NodeState.RESUMING, 1)
    assert busy.node.powered_since is None  # a stale listing of it as running is not billed


def test_a_resume_is_not_taken_for_done_by_a_listing_of_the_former_run(busy):
    busy.tell(events.LinkLost(busy.node.id))
    busy.listed(STOPPED)
    busy.listed(RUNNING, after_s=60, started_at=busy.node.started_at)
    assert (busy.node.state, busy.node.powered_since) == (NodeState.RESUMING, None)
    busy.listed(RUNNING, started_at=busy.now)
    assert busy.node.state is NodeState.BOOTING


def test_no_start_is_sent_while_listings_fail(busy):
    busy.tell(events.LinkLost(busy.node.id))
    assert busy.listed(STOPPED) == ["start"]
    failure = Failure(Fault.UNKNOWN, "no reply came")
    busy.tell(events.PowerAnswered(SITE, "start", [busy.node.instance_id], failure))
    assert busy.tell(events.Listed(SITE, busy.now, failure=failure), after_s=600) == []
    assert busy.listed(STOPPED) == ["start"]


def test_a_stop_is_repeated_only_once_a_listing_is_too_late_to_be_stale(stopping):
    assert stopping.listed(RUNNING, after_s=20) == []
    assert stopping.listed(RUNNING, after_s=20) == ["stop"]


def test_a_stopped_machine_that_is_started_from_outside_is_stopped_again(stopping):
    stopping.listed(STOPPED, after_s=60)
    assert (stopping.listed(RUNNING), stopping.listed(STOPPING)) == ([], [])
    assert stopping.node.state is NodeState.STOPPED
    assert stopping.listed(RUNNING, after_s=60) == ["stop"]
    assert stopping.node.reason.code == "started-outside"


def test_a_termination_is_believed_even_while_the_agent_answers(busy):
    assert busy.listed(MachineState.SHUTTING_DOWN) == []
    assert (busy.node.wanted, len(busy.node.slots)) == (WantedPower.TERMINATED, 1)


@pytest.mark.parametrize(
    ("change", "to"), [(fleet.observe, ObservedPower.NOT_LAUNCHED), (fleet.set_link, LinkState.BOOTING)]
)
def test_a_change_outside_its_table_is_refused(busy, change, to):
    with pytest.raises(AssertionError, match="node-1 cannot go from"):
        change(busy.core.state, busy.node, to)


@pytest.mark.parametrize(
    ("stored", "state", "call"),
    [
        ({"state": "booting"}, "booting", ""),
        ({"state": "preparing"}, "preparing", ""),
        ({"state": "ready"}, "ready", ""),
        ({"state": "ready", "doomed": True}, "draining", ""),
        ({"state": "draining", "doomed": True}, "draining", ""),
        ({"state": "stopping", "stopped_itself": False}, "stopping", "stop"),
        ({"state": "stopping", "stopped_itself": True}, "stopping", ""),
        ({"state": "stopped", "doomed": True}, "stopped", ""),
        ({"state": "resuming"}, "resuming", "start"),
        ({"state": "terminating"}, "terminating", "terminate"),
    ],
)
def test_a_node_of_format_1_goes_on_as_it_was(tmp_path, stored, state, call):
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        db.executescript(FORMAT_1.read_text())
        record = json.loads(db.execute("SELECT record FROM nodes WHERE id = 'node-1'").fetchone()[0]) | stored
        db.execute("UPDATE nodes SET record = ? WHERE id = 'node-1'", [json.dumps(record)])
        db.commit()
    with closing(Store(tmp_path / "state.db")) as store:
        core = Core(policy_of(), START_S + 300, 0, stored=store.load(START_S))
        node = core.state.nodes["node-1"]
        assert (node.state.value, node.needed_call, node.is_retiring) == (state, call, record["doomed"])
        assert node.launch_secret == record["proof"]
        assert (
            core.state.sites[SITE].launches["5b8d7b2557ae2961"].record.order.launch_secret.startswith("bd94")
        )
        step = core.step([], START_S + 300)
        core.validate(step)
        store.commit(step.changes)
        again = store.load(START_S).nodes[0]
        assert (again.wanted, again.observed, again.retirement) == (
            node.wanted,
            node.observed,
            node.retirement,
        )


def test_only_fleet_and_money_assign_to_a_nodes_stored_fields():
    core, stored = Path(tidemill.core.__file__).parent, {field.name for field in fields(NodeRecord)}
    writers = {
        path.relative_to(core).as_posix()
        for path in core.rglob("*.py")
        for each in ast.walk(ast.parse(path.read_text()))
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
        if each.attr in stored and ast.unparse(each.value) == "node"
    }
    assert {path for path in writers if not path.startswith("money/")} == {"nodes/fleet.py"}

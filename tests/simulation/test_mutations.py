"""Breaks the product in one way at a time, and sees the simulation name the rule that is then broken."""

import dataclasses
import itertools
import math

import pytest

from tests.simulation.harness import Simulation, job
from tests.simulation.rules.rule import Rule, ViolationError
from tests.simulation.seeded import debugging_work, home_moves, host_faults, reruns, resumable_work, spot_work
from tests.simulation.seeded.faults import Faults
from tests.simulation.seeded.run import SeededRun
from tidemill.controller import provider_calls
from tidemill.controller.down import sweeping, teardown
from tidemill.controller.home import home_disk, move_mark
from tidemill.controller.provider_calls import ProviderCalls
from tidemill.controller.stepper import Stepper
from tidemill.core import after_restore
from tidemill.core.cloud import limits, listing
from tidemill.core.effects import SetTimeout, StartAttempt
from tidemill.core.jobs import attempts, job_lifecycle, keeps
from tidemill.core.jobs.kinds import InteractiveJob
from tidemill.core.money import billing, budget, estimates, funding
from tidemill.core.moves import moves, preemption
from tidemill.core.nodes import fleet, node_lifecycle, shared_gpus, silent_hosts
from tidemill.core.scheduling import backfill, overflow, reservations
from tidemill.core.spot import slack
from tidemill.core.step import Core
from tidemill.model.changes import DAY_S
from tidemill.model.jobs import Ending, Outcome
from tidemill.model.machines import Failure, Fault, MachineState
from tidemill.model.nodes import LinkState
from tidemill.model.resources import FreeResources
from tidemill.schema.views import DownReport
from tidemill.store import codec, restores
from tidemill.store.store import Store

SEEDS = 200
MUTATIONS = {}


def breaks(rule, *kinds):
    """`kinds` are the faults that bring it out soonest."""

    def register(mutation):
        MUTATIONS[mutation] = rule, kinds
        return mutation

    return register


class Patcher:
    def __init__(self, monkeypatch):
        self.set, self.undo = monkeypatch.setattr, monkeypatch.undo

    def wrap(self, owner, name):
        """The decorated function takes the real one's place, and gets it as its first argument."""
        real = getattr(owner, name)
        return lambda fake: self.set(owner, name, lambda *given, **named: fake(real, *given, **named))


@pytest.fixture
def patch():
    """Of its own, so that undoing a mutation leaves the test's surroundings as they are."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield Patcher(monkeypatch)


# Jobs


@breaks(Rule.SPAWNED_ONCE)
def a_rerun_keeps_its_attempt_number(patch):
    @patch.wrap(job_lifecycle, "requeue")
    def _(real, state, job, reason):
        job.attempts -= 1
        real(state, job, reason)


@breaks(Rule.NEVER_TWICE_AT_ONCE, Faults.partition)
def a_silent_nodes_jobs_rerun_at_once(patch):
    @patch.wrap(node_lifecycle, "_review_silent")
    def _(real, state, node):
        real(state, node)
        for slot in [slot for slot in node.slots if slot.attempt and node.link is LinkState.UNREACHABLE]:
            attempts.end_rank(state, slot, Ending(Outcome.LOST, None, state.now))


@breaks(Rule.TRUE_SUCCESS, Faults.power_cut)
def a_lost_rank_counts_as_a_success(patch):
    real = Ending.succeeded.fget
    patch.set(Ending, "succeeded", property(lambda ending: real(ending) or ending.outcome is Outcome.LOST))


@breaks(Rule.FAILS_FOR_A_REASON, Faults.power_cut)
def a_lost_node_is_the_jobs_fault(patch):
    patch.set(attempts, "_NOT_ITS_FAULT", ())


@breaks(Rule.NO_JOB_LOST)
def a_job_that_loses_its_place_is_not_queued_again(patch):
    @patch.wrap(reservations, "unreserve")
    def _(real, state, slot):
        reservations.dequeue(state, job := real(state, slot))
        return job


@breaks(Rule.DEPENDENCIES)
def dependencies_are_not_awaited(patch):
    patch.set(job_lifecycle, "_await_dependencies", lambda state, live, ended: "")


@breaks(Rule.MAX_PARALLEL)
def running_members_are_not_counted(patch):
    @patch.wrap(job_lifecycle, "_admit")
    def _(real, state, live, **options):
        live.admitted = 0
        real(state, live, **options)


@breaks(Rule.EVERYTHING_ENDS, Faults.crash)
def a_start_that_was_lost_is_not_repeated(patch):
    @patch.wrap(attempts, "resynchronize")
    def _(real, state, node, event):
        count = len(state.effects)
        real(state, node, event)
        state.effects[count:] = [each for each in state.effects[count:] if not isinstance(each, StartAttempt)]


# Scheduling


@breaks(Rule.NODE_NOT_OVERBOOKED)
def cpus_are_not_booked(patch):
    @patch.wrap(FreeResources, "_add")
    def _(real, room, need, devices, sign):
        real(room, need._replace(millicpus=0), devices, sign)


@breaks(Rule.GPU_BOOKED_ONCE)
def every_job_is_told_to_use_the_first_gpus(patch):
    @patch.wrap(attempts, "_start_rank")
    def _(real, state, job, slot):
        real(state, job, slot)
        told = dataclasses.replace(slot, devices=tuple(range(len(slot.devices))))
        state.effects[-1] = dataclasses.replace(state.effects[-1], slot=told)


@breaks(Rule.NO_STARVATION)
def no_node_is_kept_for_a_blocked_job(patch):
    patch.set(backfill.BackfillLimit, "protect", lambda fence, job_class: None)


@breaks(Rule.NO_STARVATION)
def no_room_is_made_for_a_larger_machine(patch):
    patch.set(backfill, "_start_drain", lambda *_: None)


# Machines


@breaks(Rule.MAX_NODES)
def a_repeated_launch_has_a_new_token(patch):
    numbers = itertools.count()
    patch.set(Store, "launch_parameters", lambda store, launch_id: None)
    patch.wrap(Store, "fix_launch")(lambda real, *given: real(*given) or True)

    @patch.wrap(ProviderCalls, "launch")
    def _(real, calls, effect):
        order = dataclasses.replace(effect.order, token=f"token-{next(numbers)}")
        real(calls, dataclasses.replace(effect, order=order))


@breaks(Rule.EVERYTHING_ENDS, Faults.orphan)
def orphans_are_not_swept(patch):
    patch.set(listing, "sweep_orphans", lambda state, site, strangers: None)


@breaks(Rule.GONE_MEANS_GONE)
def a_machine_is_gone_once_it_shuts_down(patch):
    @patch.wrap(listing, "_await_termination")
    def _(real, state, site, node, machine, **options):
        real(state, site, node, dataclasses.replace(machine, state=MachineState.TERMINATED), **options)


@breaks(Rule.RESULTS_KEPT, Faults.sleep)
def a_stopped_node_is_terminated_with_its_results(patch):
    patch.set(
        node_lifecycle, "_resume", lambda state, node: node_lifecycle.terminate(state, node, "it stopped")
    )


@breaks(Rule.DOWN_LEAVES_NOTHING, Faults.down)
def down_does_not_wait_and_reports_success(patch):
    patch.set(teardown.Teardown, "report", lambda *_, **__: DownReport())
    patch.set(sweeping, "CONFIRM_DEADLINE_S", 0.0)


@breaks(Rule.DOWN_LASTS, Faults.down)
def down_leaves_no_mark(patch):
    patch.set(home_disk, "mark_down", lambda home: None)


# The store


@breaks(Rule.CORE_IS_VALID)
def a_node_that_gains_room_is_not_offered_to_jobs(patch):
    @patch.wrap(reservations, "vacate")
    def _(real, state, slot):
        real(state, slot)
        state.pool_of(state.nodes[slot.node_id]).open.pop(slot.node_id, None)


@breaks(Rule.STORE_IS_WHOLE)
def memory_is_kept_after_a_failed_commit(patch):
    patch.set(Stepper, "recover", lambda stepper, error: None)


@breaks(Rule.IDS_ARE_NEW, Faults.restore)
def a_restore_skips_no_numbers(patch):
    patch.set(restores, "SKIPPED_NUMBERS", 0)
    patch.set(restores, "SKIPPED_NUMBERS_PER_S", 0)
    patch.set(restores, "NUMBER_CYCLE", 1)


@breaks(Rule.NEVER_TWICE_AT_ONCE, Faults.restore)
def a_restored_home_starts_work_at_once(patch):
    patch.set(after_restore, "blocking_site", lambda *_: "")
    patch.set(after_restore, "_terminate", lambda *_: None)


# Money


@breaks(Rule.HOURLY_BUDGET)
def the_hourly_budget_is_ignored(patch):
    patch.set(limits, "fleet_hourly_left_usd", lambda state: math.inf)


@breaks(Rule.LEDGER_ADDS_UP)
def jobs_are_not_charged(patch):
    patch.set(billing, "_charge_share", lambda state, node, slot: None)


@breaks(Rule.EVERY_MACHINE_IS_BILLED)
def an_unanswered_launch_is_taken_to_have_failed(patch):
    @patch.wrap(provider_calls, "as_failure")
    def _(real, error):
        failure = real(error)
        return Failure(Fault.SPENT_TOKEN, failure.message) if failure.fault is Fault.UNKNOWN else failure


@breaks(Rule.SETTLED_BILL, Faults.sleep)
def a_nodes_own_record_of_its_power_off_is_ignored(patch):
    patch.wrap(estimates, "correct")(lambda real, state, node, *_: node.estimates.clear())


@breaks(Rule.ESTIMATES_ARE_HONEST, Faults.sleep)
def an_estimate_passes_for_the_truth(patch):
    patch.set(estimates, "node_margin", lambda *_: estimates.Margin())


@breaks(Rule.EXCESS_WITHIN_LEASE, Faults.sleep)
def a_node_is_billed_until_the_controller_returns(patch):
    patch.set(billing, "lease_end", lambda node: node.lease_renewed_at + 30 * DAY_S)


@breaks(Rule.USERS_PAY_THEIR_OWN)
def one_user_pays_for_all(patch):
    @patch.wrap(billing, "_charge")
    def _(real, state, node, user, *rest):
        real(state, node, user and "ada", *rest)


@breaks(Rule.DAILY_BUDGET, Faults.sold_out)
def jobs_start_when_the_money_is_spent(patch):
    patch.set(budget, "exhausted_now", lambda state: {})
    patch.set(funding, "tell_agents", lambda state: None)


@breaks(Rule.BUDGET_ENDS_WORK_WHEN_SPENT, Faults.sold_out)
def a_budget_ends_work_at_half_its_sum(patch):
    patch.wrap(billing, "spent_usd")(lambda real, *given: tuple(2 * usd for usd in real(*given)))


@breaks(Rule.BUDGET_ENDS_WORK_WHEN_SPENT, Faults.sold_out)
def a_budget_ends_no_work(patch):
    patch.set(budget, "enforce", lambda *_: None)
    patch.set(funding, "tell_agents", lambda state: None)


@breaks(Rule.NEVER_TWICE_AT_ONCE, host_faults.silent_host)
def a_silent_host_is_given_no_longer_than_lost_after(patch):
    patch.set(silent_hosts, "dead_after_s", lambda lost_after_s: lost_after_s)


@breaks(Rule.NEVER_TWICE_AT_ONCE, host_faults.new_lost_after)
def a_silent_host_is_held_to_a_lost_after_that_it_never_heard_of(patch):
    patch.set(silent_hosts, "_longer", lambda first_s, _: first_s)


@breaks(Rule.NEVER_TWICE_AT_ONCE, host_faults.silent_host, Faults.clock_jump)
def a_jump_of_the_clock_counts_as_silence(patch):
    @patch.wrap(fleet, "wake")
    def wake(real, state, node):
        silent_since = node.silent_since
        real(state, node)
        node.silent_since = silent_since


@breaks(Rule.BUSY_GPU_AVOIDED, host_faults.stranger_on_a_gpu)
def a_gpu_is_not_looked_at_before_it_is_given_out(patch):
    patch.set(shared_gpus, "are_checked", lambda state, slots: True)


@breaks(Rule.DRAINS_HOLD, host_faults.drained_host, Faults.crash)
def a_restart_forgets_drains(patch):
    patch.wrap(Store, "load")(lambda real, store, now: dataclasses.replace(real(store, now), drains={}))


@breaks(Rule.OVERFLOW_WAITS, host_faults.stranger_on_a_gpu)
def a_job_tries_the_next_pool_at_once(patch):
    patch.set(overflow, "must_wait", lambda state, job_class, pool: False)


# Moves


@breaks(Rule.ONLY_WILLING_JOBS_MOVE, resumable_work, Faults.crash)
def any_resumable_job_gives_way(patch):
    @patch.wrap(preemption._Outlook, "victims_for")
    def victims_for(real, outlook, state, wants, ranks):
        jobs = (each.job for each in outlook.slots.values())
        return [each for each in jobs if moves.can_stop(state, each)] or real(outlook, state, wants, ranks)


@breaks(Rule.DESTINATION_FIRST, resumable_work, Faults.crash)
def a_job_is_stopped_as_its_destination_is_ordered(patch):
    @patch.wrap(moves, "begin")
    def begin(real, state, moved, nodes, cause):
        real(state, moved, nodes, cause)
        moves.preempt(state, moved, cause)


@breaks(Rule.MOVES_KEEP_PROGRESS, resumable_work, Faults.crash)
def the_last_checkpoint_is_not_recorded(patch):
    patch.set(Store, "save_checkpoint", lambda store, key, manifest: None)


@breaks(Rule.MOVES_ARE_FREE, resumable_work, Faults.crash)
def a_move_counts_as_a_rerun(patch):
    patch.set(
        moves, "conclude", lambda state, moved: attempts._rerun(state, moved, moved.move.cause, state.now)
    )


@breaks(Rule.FAILS_FOR_A_REASON, resumable_work, Faults.crash)
def a_stop_that_the_store_has_forgotten_counts_as_a_failure(patch):
    patch.set(after_restore, "was_stopped_by_lost_home", lambda state, job: False)

    @patch.wrap(codec, "load_progress")
    def load_progress(real, loaded, *rest):
        real(loaded, *rest)
        loaded.move = None


@breaks(Rule.WAITS_ONLY_WITH_SLACK, spot_work, Faults.sold_out)
def every_job_with_a_deadline_is_taken_to_keep_its_progress(patch):
    @patch.wrap(slack, "spare_s")
    def spare_s(real, state, pool, work, offers):
        return real(state, pool, work._replace(keeps_progress=True), offers)


@breaks(Rule.ONE_OWNER, home_moves.move_home)
def the_mark_of_a_move_is_not_read(patch):
    patch.set(move_mark, "read_mark", lambda home: None)


@breaks(Rule.TIMEOUTS_ARRIVE, reruns, Faults.sold_out)
def a_new_timeout_is_not_sent(patch):
    @patch.wrap(Stepper, "perform")
    def perform(real, stepper, effect):
        if not isinstance(effect, SetTimeout):
            real(stepper, effect)


@breaks(Rule.KEPT_IS_SHOWN, debugging_work, Faults.sold_out)
def a_node_is_not_told_that_a_kept_job_was_given_up(patch):
    @patch.wrap(keeps, "end_of_job")
    def end_of_job(real, state, job_id):
        before = list(state.effects)
        real(state, job_id)
        state.effects[:] = before


@breaks(Rule.USERS_PAY_THEIR_OWN, debugging_work, Faults.sold_out)
def a_kept_job_pays_nothing(patch):
    patch.set(billing, "charge_keeps", lambda state, node: None)


@breaks(Rule.INTERACTIVE_RUNS_ONCE, debugging_work, Faults.power_cut)
def an_interactive_job_is_run_again(patch):
    patch.set(InteractiveJob, "reruns", True)


@pytest.mark.slow
@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.__name__)
def test_the_simulation_fails_if(mutation, patch):
    rule, kinds = MUTATIONS[mutation]
    mutation(patch)
    if rule is not Rule.CORE_IS_VALID:  # it would name many faults first, and hide whether their rule works
        patch.set(Core, "validate", lambda core, step: None)
    others = {}
    for seed in range(SEEDS):
        try:
            SeededRun(seed, kinds).run()
        except ViolationError as error:
            if error.rule is rule:
                print(f"seed {seed}, after {others}: {error}")
                break
            others[seed] = error.rule.name
        except Exception as error:  # a broken product may also crash, which names no rule
            others[seed] = repr(error)
    else:
        pytest.fail(f"no seed broke {rule.name}; these broke other rules: {others}")
    patch.undo()
    SeededRun(seed, kinds).run()  # so the failure was the mutation's doing


def test_every_rule_has_a_mutation():
    assert {rule for rule, _ in MUTATIONS.values()} == set(Rule)


@pytest.mark.parametrize("is_repeated", [True, False])
def test_only_a_start_that_was_lost_needs_repeating(is_repeated, patch):
    if not is_repeated:
        a_start_that_was_lost_is_not_repeated(patch)
    sim = Simulation()
    (delivered,) = sim.submit(job(600))
    sim.until_running()
    (lost,) = sim.submit(job(60))
    assert sim.state.jobs[lost].attempts == 1
    sim.controller.crash(1)  # the start is committed, and still on its way
    sim.run(3600)
    assert [key.job_id for key in sim.spawns] == ([delivered, lost] if is_repeated else [delivered])
    assert sim.states()["succeeded"] == 1 + is_repeated

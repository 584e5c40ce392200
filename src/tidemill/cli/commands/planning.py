"""`plan` and `simulate`. They rent nothing, and need neither a controller nor AWS."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from tidemill.cli.output import json_option, note, print_fields, print_json, print_table, printable, say
from tidemill.common.formatting import counted, dollars, duration
from tidemill.model.errors import InputError, TidemillError

if TYPE_CHECKING:
    from tidemill.schema.views import NodeView
    from tidemill.sim.jobs import TraceJob
    from tidemill.sim.plan import PlanReport
    from tidemill.sim.results import Result
    from tidemill.sim.scenario import Scenario
    from tidemill.sim.spot_market import SpotMarket

MAX_SCENARIOS = 16
USUAL_SPOT_LIFETIME = "1d"
_SHOWN_ROWS = 8
_SHOWN_TYPES = 5
_TOO_LARGE = "no pool has machines that are large or many enough"

_format_option = click.option(
    "--format",
    "format_name",
    type=click.Choice(["csv", "swf", "sacct"], case_sensitive=False),
    help="The trace's format. Default: told from its text.",
)


@click.command(
    epilog="""\b
Examples:
  tidemill plan
  tidemill plan --trace jobs.csv --config bigger.yaml"""
)
@click.option("--trace", metavar="FILE", help="Take every row of this trace as waiting now.")
@_format_option
@click.option("--config", "config_path", metavar="FILE", help="Use this config instead of the home's.")
@json_option
def plan(trace: str | None, format_name: str | None, config_path: str | None, as_json: bool) -> None:
    """Show what an empty fleet would rent for the jobs that are queued now, or for those of a trace."""
    from tidemill.sim.plan import plan_now

    scenario = _load_scenario(config_path)
    if trace is None:
        jobs, ids, present = _read_queue()
    else:
        jobs, ids, present = _read_jobs(trace, format_name, timed=False), None, []
    report = plan_now(scenario, jobs, present)

    def named(rows: list[int]) -> Sequence[int | str]:
        return rows if ids is None else [ids[row] for row in rows]

    if as_json:
        nodes = [{**vars(node), "jobs": named(node.jobs)} for node in report.nodes]
        lists = {"nodes": nodes, "unplaced": named(report.unplaced), "too_large": named(report.too_large)}
        print_json({**vars(report), **lists})
        return
    _print_plan(report)
    _say_overflow(scenario, report)
    held_back = sorted({*report.unplaced} - {*report.too_large})
    _say_left_out(named(report.too_large), _TOO_LARGE)
    _say_left_out(named(held_back), "they must wait for room, which the hosts, max_nodes or the budget limit")


@click.command(
    epilog="""\b
Examples:
  tidemill jobs --trace > history.csv
  tidemill simulate history.csv --schedule schedule.json
  tidemill simulate history.csv --idle-timeout 1m,5m,30m --plot out.svg
  tidemill simulate history.csv --add-host gpu-box
  tidemill simulate history.csv --config now.yaml --config spot.yaml --seed 1"""
)
@click.argument("trace", metavar="FILE")
@_format_option
@click.option(
    "--boot", default="45s", show_default=True, metavar="TIME", help="How long a machine takes to start."
)
@click.option(
    "--restart",
    default="0s",
    show_default=True,
    metavar="TIME",
    help="What each attempt but the first spends before it makes progress.",
)
@click.option(
    "--config",
    "config_paths",
    multiple=True,
    metavar="FILE",
    help="Instead of the home's. Repeat to compare.",
)
@click.option(
    "--idle-timeout",
    "idle_timeouts",
    multiple=True,
    metavar="TIME",
    help="For every pool. Repeat to compare.",
)
@click.option(
    "--add-host",
    "added_hosts",
    multiple=True,
    metavar="HOST",
    help="Compare with one more host of this one's size. Repeat to add more.",
)
@click.option(
    "--seed", type=click.IntRange(min=0), help="Reclaim spot machines at random times, from this seed."
)
@click.option(
    "--spot-lifetime",
    metavar="TIME",
    help=f"Reclaim spot machines after this long, on average. Default with --seed: {USUAL_SPOT_LIFETIME}.",
)
@click.option(
    "--spot-market",
    "market_path",
    metavar="FILE",
    help="Replay these spot prices and shortages: a CSV of at_s,zone,instance_type,spot_usd.",
)
@click.option("--schedule", metavar="OUT.json", help="Write every node and placement, for an audit.")
@click.option("--plot", metavar="OUT.svg", help="Draw nodes, cost and waiting jobs over time.")
@json_option
def simulate(
    trace: str,
    format_name: str | None,
    boot: str,
    restart: str,
    config_paths: tuple[str, ...],
    idle_timeouts: tuple[str, ...],
    added_hosts: tuple[str, ...],
    seed: int | None,
    spot_lifetime: str | None,
    market_path: str | None,
    schedule: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Show what a workload would cost, by replaying it through the real scheduler.

    FILE is a CSV with submit_s,duration_s,cpus,memory_gib,gpus,nodes, a log in the Standard Workload Format,
    or the output of Slurm's `sacct --parsable2`.
    """
    from tidemill.config.units import parse_duration
    from tidemill.sim import chart
    from tidemill.sim.driver import Conditions
    from tidemill.sim.replay import replay
    from tidemill.sim.spot_market import read_spot_market

    if market_path is not None and (spot_lifetime or seed is not None):
        raise InputError(
            "--spot-market says when machines are reclaimed. Leave out --seed and --spot-lifetime."
        )
    market = None if market_path is None else read_spot_market(market_path)
    lifetime = spot_lifetime or (None if seed is None else USUAL_SPOT_LIFETIME)
    lifetime_s = None if lifetime is None else parse_duration(lifetime, "--spot-lifetime")
    if lifetime_s is not None and lifetime_s < 60:
        raise InputError("--spot-lifetime is under a minute, so no job could start. Give a time such as 12h.")
    restart_s = parse_duration(restart, "--restart")
    conditions = Conditions(parse_duration(boot, "--boot"), lifetime_s, seed or 0, restart_s)
    scenarios = _scenarios(config_paths, idle_timeouts, added_hosts, market)
    _check_outputs({"--schedule": schedule, "--plot": plot}, [trace, *config_paths, market_path or trace])
    if schedule and len(scenarios) > 1:
        raise InputError(
            "--schedule holds one replay. Give at most one --config and --idle-timeout, and no --add-host."
        )
    if plot and os.path.splitext(plot)[1].lower() not in ("", ".svg"):
        raise InputError("--plot draws an SVG. Give a name that ends in .svg.")
    jobs = _read_jobs(trace, format_name, timed=True)
    if market and market.begins_s > (first_s := min((job.submit_s for job in jobs), default=math.inf)):
        note(
            f"The first job comes at {first_s:.0f}s, and {market.source} begins at {market.begins_s:.0f}s, "
            "so there is no spot in between. Check that both files count from the same moment."
        )
    results = []
    for scenario in scenarios:
        with _progress(scenario.label, len(jobs)) as report:
            results.append(replay(scenario, jobs, conditions, report))
    if schedule:
        _write(schedule, json.dumps(results[0].schedule()) + "\n")
    if plot:
        _write(plot, chart.draw(results))
    if not (lifetime or market) and any(
        rental.offer.market == "spot" for r in results for rental in r.rentals
    ):
        note("No spot machine was reclaimed in this replay. Add --seed or --spot-lifetime to model that.")
    _print_results(results, as_json)


def _load_scenario(path: str | None, market: SpotMarket | None = None) -> Scenario:
    from tidemill.config.home import Home
    from tidemill.config.loader import load_config, load_config_file
    from tidemill.sim.scenario import Scenario

    config = load_config(Home.from_env()) if path is None else load_config_file(path)
    if not any(pool.capabilities.costs_money for pool in config.pools.values()):
        note("The config's pools cost nothing. `tidemill init ec2` adds one that rents.")
    elif config.prices is None:
        note("Using the built-in prices of us-east-1. For others, set `prices:` in the config.")
    return Scenario.of(config, path or "config.yaml", note, market)


def _scenarios(
    config_paths: Sequence[str],
    idle_timeouts: Sequence[str],
    added_hosts: Sequence[str],
    market: SpotMarket | None,
) -> list[Scenario]:
    from tidemill.config.units import describe_duration, parse_duration

    timeouts_s = [
        parse_duration(part, "--idle-timeout") for text in idle_timeouts for part in text.split(",")
    ]
    if max(1, len(config_paths)) * max(1, len(timeouts_s)) * (1 + len(added_hosts)) > MAX_SCENARIOS:
        raise InputError(f"That is more than {MAX_SCENARIOS} replays. Give fewer settings to compare.")
    bases = []
    for base in [_load_scenario(path, market) for path in config_paths] or [_load_scenario(None, market)]:
        bases.append(base)
        for host in added_hosts:
            bases.append(bases[-1].with_host_like(host, f"{bases[-1].label} + {host}"))
    varied = [
        base.with_idle_timeout(seconds, f"{base.label}, idle {describe_duration(seconds)}")
        for base in bases
        for seconds in timeouts_s
    ]
    return varied or bases


def _read_jobs(path: str, format_name: str | None, *, timed: bool) -> list[TraceJob]:
    from tidemill.sim.traces import read_trace

    trace = read_trace(path, format_name, timed=timed)
    if trace.skipped:
        note(f"Skipped {counted(trace.skipped, 'record')} of jobs that never ran, or have not ended.")
    return trace.jobs


def _read_queue() -> tuple[list[TraceJob], list[str] | None, list[NodeView]]:
    """The jobs that wait, their ids, and the nodes."""
    from tidemill.client.connection import Connection
    from tidemill.client.job_pages import job_rows
    from tidemill.client.local_controller.starting import StoppedError
    from tidemill.model.resources import GIB
    from tidemill.schema import views, wire
    from tidemill.sim.jobs import TraceJob, spec_of

    connection = Connection(autostart=False)
    try:
        rows = list(job_rows(connection, states=["queued"]))
        nodes = wire.view_from_json(list[views.NodeView], connection.get("/nodes"))
    except StoppedError:
        note("No controller is running, so no queue was read. To plan for a file of jobs, give --trace FILE.")
        rows, nodes = [], []
    if connection.url:
        note("The queue is the server's, but the config is this machine's. Give the server's with --config.")
    jobs = []
    for index, row in enumerate(rows):
        gpu = row["gpu_model"] or "", row.get("gpu_memory_bytes") or 0
        options = {
            key: row[key] for key in ("queue", "priority", "pool", "market", "instance_type") if row[key]
        }
        spec = spec_of(row["cpus"], row["memory_bytes"] / GIB, row["gpus"], row["ranks"], gpu, **options)
        jobs.append(TraceJob(index, 0.0, 0.0, spec))
    return jobs, [row["id"] for row in rows], nodes


def _check_outputs(outputs: dict[str, str | None], inputs: Sequence[str]) -> None:
    """Before the replay, which may take a while."""
    taken = {os.path.realpath(path) for path in inputs}
    for option, path in outputs.items():
        if path is None:
            continue
        real = os.path.realpath(path)
        if real in taken:
            raise InputError(
                f"{option} would overwrite {path}, which this command also uses. Give another name."
            )
        if os.path.isdir(real) or not os.path.isdir(os.path.dirname(real)):
            raise InputError(f"{option}: cannot write {path}. Give a file's name, in a folder that exists.")
        taken.add(real)


def _write(path: str, text: str) -> None:
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise TidemillError(f"Cannot write {path}: {error.strerror}. Give another path.") from None


@contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with click.progressbar(length=total, label=printable(label), show_pos=True, file=sys.stderr) as bar:
        yield lambda done: bar.update(done - bar.pos)


def _print_plan(report: PlanReport) -> None:
    if not report.nodes:
        say("Nothing would be rented.")
        return
    kinds: dict[tuple[str, str, str, float], list[list[int]]] = {}  # each node's jobs
    for node in report.nodes:
        market = "" if node.host else node.market
        kinds.setdefault((node.pool, node.instance_type, market, node.hourly_usd), []).append(node.jobs)
    header = ["POOL", "TYPE", "MARKET", "NODES", "JOBS", "AN HOUR"]
    rows = (
        [*kind[:3], len(nodes), len(set().union(*nodes)), dollars(len(nodes) * kind[3])]
        for kind, nodes in sorted(kinds.items(), key=lambda item: -len(item[1]) * item[0][3])
    )
    print_table(header, rows, right=header[3:])
    extras_usd = report.extras_hourly_usd
    extras = f", and {dollars(extras_usd)} for disks and addresses" if extras_usd else ""
    if count := sum(not node.host for node in report.nodes):
        say(f"\n{dollars(report.hourly_usd)} an hour for {counted(count, 'node')}{extras}.")
    else:
        say("\nNothing would be rented.")


def _say_overflow(scenario: Scenario, report: PlanReport) -> None:
    used = {node.pool for node in report.nodes}
    for name, pool in scenario.policy.pools.items():
        routes = (
            pools[pools.index(name) + 1 :] for pools in scenario.policy.queues.values() if name in pools
        )
        if pool.overflow_after_s and any(used.intersection(later) for later in routes):
            wait = duration(pool.overflow_after_s)
            say(f"Jobs that {name} could hold first wait {wait} for room there (overflow_after).")


def _print_results(results: Sequence[Result], as_json: bool) -> None:
    summaries = [{"label": result.scenario.label, **result.summary()} for result in results]
    for summary in summaries[1:]:
        summary["saves_usd"] = _saving_usd(summaries[0], summary)
    if as_json:
        print_json(summaries[0] if len(summaries) == 1 else summaries)
    elif len(summaries) == 1:
        _print_summary(summaries[0], results[0].too_large)
    else:
        rows = [_comparison_row(summary) for summary in summaries]
        header = list(rows[0])
        print_table(header, (list(row.values()) for row in rows), right=header[1:])


def _saving_usd(first: dict[str, Any], other: dict[str, Any]) -> float | None:
    """None unless both did the same work."""
    if any(first[key] != other[key] for key in ("unplaced", "unfinished")):
        return None
    return float(round(sum(first[key] - other[key] for key in ("cost_usd", "extras_usd", "transfer_usd")), 9))


def _comparison_row(summary: dict[str, Any]) -> dict[str, object]:
    saving_usd = summary.get("saves_usd")
    return {
        "REPLAY": summary["label"],
        "MACHINES": dollars(summary["cost_usd"]),
        "EXTRAS": dollars(summary["extras_usd"] + summary["transfer_usd"]),
        "SAVES": None if saving_usd is None else "-" * (saving_usd < 0) + dollars(abs(saving_usd)),
        "MEAN WAIT": duration(summary["mean_wait_s"]),
        "P95 WAIT": duration(summary["p95_wait_s"]),
        "PEAK NODES": summary["peak_nodes"],
        "FINISHED": summary["finished"],
        "LEFT OUT": len(summary["unplaced"]) + len(summary["unfinished"]),
    }


def _print_summary(summary: dict[str, Any], too_large: list[int]) -> None:
    costliest = list(summary["cost_by_type_usd"].items())[:_SHOWN_TYPES]
    pools = summary["finished_by_pool"]
    shares = ", ".join(f"{count:,} in {name}" for name, count in pools.items())
    wait = f"{duration(summary['mean_wait_s'])} on average, {duration(summary['p95_wait_s'])} at p95"
    print_fields(
        [
            ("Machines", dollars(summary["cost_usd"])),
            ("Disks and addresses", dollars(summary["extras_usd"])),
            ("Transfers", dollars(summary["transfer_usd"]) if summary["transfer_usd"] else None),
            ("Finished", counted(summary["finished"], "job") + (f": {shares}" if len(pools) > 1 else "")),
            ("Cut short", counted(summary["interrupted"], "attempt") if summary["interrupted"] else None),
            ("Moves", f"{summary['moves']:,} of those" if summary["moves"] else None),
            ("Past their deadline", _some_jobs(summary["late"]) if summary["late"] else None),
            ("Wait", wait),
            ("Delay", f"{duration(summary['mean_delay_s'])} on average" if summary["interrupted"] else None),
            ("Nodes", f"{summary['launches']:,} started, {summary['peak_nodes']:,} at most at one time"),
            ("Dearest types", "\n".join(f"{name}  {dollars(usd)}" for name, usd in costliest if usd)),
        ]
    )
    _say_left_out(too_large, _TOO_LARGE)
    _say_left_out(
        sorted({*summary["unplaced"]} - {*too_large}), "max_nodes or the budget never let them start"
    )
    _say_left_out(summary["unfinished"], "the budget stopped them, or they were interrupted too often")


def _some_jobs(jobs: Sequence[int | str], what: str = "") -> str:
    shown = ", ".join(map(str, jobs[:_SHOWN_ROWS])) + (", ..." if len(jobs) > _SHOWN_ROWS else "")
    return f"{counted(len(jobs), 'job')}{what} ({shown})"


def _say_left_out(jobs: Sequence[int | str], why: str) -> None:
    if jobs:
        say(f"{_some_jobs(jobs, ' left out')}: {why}.")

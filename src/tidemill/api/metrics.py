"""The controller's numbers, in Prometheus's text format. They are gathered only when asked for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tidemill.api.calls import AppState
from tidemill.controller.metrics import Histogram
from tidemill.model.nodes import HostState, NodeState
from tidemill.providers import call_counts
from tidemill.schema.views import StatusView


class ControllerCollector(Collector):
    def __init__(self, app_state: AppState) -> None:
        self._app_state = app_state

    def collect(self) -> Iterator[Metric]:
        controller, middleware = self._app_state.controller, self._app_state.middleware
        status = controller.service.status()
        yield from _fleet(status)
        yield from _money(status)
        yield _histogram("job_wait_seconds", "From queued to started.", controller.metrics.wait_s)
        yield _histogram(
            "step_seconds", "One step of the controller, with its commit.", controller.metrics.step_s
        )
        made = {(action,): count for action, count in call_counts.made().items()}
        yield _counter("ec2_calls", "Calls to AWS, failed ones included.", ["action"], made)
        yield _counter("ec2_errors", "Calls to AWS that failed.", ["action", "code"], call_counts.failed())
        replies = {(str(code),): count for code, count in middleware.replies.items() if code}
        yield _counter("http_replies", "Replies of the API.", ["status"], replies)
        yield GaugeMetricFamily(
            "tidemill_http_open_requests", "Streams and waits included.", middleware.open_requests
        )


def _fleet(status: StatusView) -> Iterator[Metric]:
    states = [state.value for state in (*NodeState, *HostState) if state is not NodeState.GONE]
    nodes = {state: status.nodes.get(state, 0) for state in states}
    problems = {pool.name: int(bool(pool.problem)) for pool in status.pools}
    yield GaugeMetricFamily("tidemill_queue_depth", "Jobs that wait.", status.jobs["queued"])
    yield _gauge("jobs", "Jobs in each state.", "state", status.jobs)
    yield _gauge("nodes", "Nodes in each state.", "state", nodes)
    yield _gauge("pool_problem", "1 while a pool is paused or cannot launch.", "pool", problems)
    yield GaugeMetricFamily("tidemill_warnings", "How many warnings `status` shows.", len(status.warnings))


def _money(status: StatusView) -> Iterator[Metric]:
    budget = status.budget
    spent = {"day": budget.spent_today_usd, "month": budget.spent_this_month_usd}
    caps = {"hour": budget.hourly_usd, "day": budget.daily_usd, "month": budget.monthly_usd}
    yield GaugeMetricFamily("tidemill_hourly_usd", "What the fleet costs an hour, now.", status.hourly_usd)
    yield _gauge("spend_usd", "Spent in this day or month, in UTC.", "period", spent)
    ranges = {"day": budget.today_estimate, "month": budget.month_estimate}
    doubts = {period: each.most_usd - each.least_usd if each else 0.0 for period, each in ranges.items()}
    yield _gauge(
        "spend_uncertainty_usd", "Above 0 while the spend is an estimate: its range.", "period", doubts
    )
    yield _gauge("budget_usd", "The caps that are set.", "period", caps)


def _gauge(name: str, text: str, label: str, values: Mapping[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"tidemill_{name}", text, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family


def _counter(name: str, text: str, labels: list[str], values: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"tidemill_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _histogram(name: str, text: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"tidemill_{name}", text, buckets, histogram.sum)

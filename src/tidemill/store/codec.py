"""Records to and from JSON. Fields go by name, and a missing one takes its default, so adding one is safe."""

from __future__ import annotations

import functools
import json
from dataclasses import fields
from typing import Any

from tidemill.model.jobs import Ending, JobRecord, Outcome, Slot
from tidemill.model.machines import LaunchOrder
from tidemill.model.nodes import LaunchRecord, NodeRecord, NodeState
from tidemill.model.offers import Offer
from tidemill.model.reasons import Reason, Why
from tidemill.model.resources import Resources
from tidemill.model.spec import JobSpec

dumps = json.JSONEncoder(separators=(",", ":"), default=Reason.as_dict).encode

_MAX_SHARED_REASONS = 64  # the members of an array mostly end alike
_PROGRESS = (
    *("failures", "interruptions", "boot_failures", "cancelling", "master_port", "hosts"),
    *("wanted_ranks", "target_ranks", "workers_lost", "least_scratch_bytes"),
)
_NODE_FIELDS = [field.name for field in fields(NodeRecord)]
# A spec's defaults may change between versions; a stored job must not change with them.
_SPEC_FIELDS = [field.name for field in fields(JobSpec)]
_SLOT_DEFAULTS = {
    field.name: field.default for field in fields(Slot) if field.name not in ("job_id", "ending")
}


def _by_name(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _with_tuples(data: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}


def reason_from(data: dict[str, Any] | str | None) -> Reason | None:
    if not data:
        return None
    return Why.TEXT(text=data) if isinstance(data, str) else Reason(**data)


@functools.lru_cache(_MAX_SHARED_REASONS)
def load_reason(text: str) -> Reason:
    return Reason(**json.loads(text))


def dump_spec(spec: JobSpec) -> str:
    data = {name: getattr(spec, name) for name in _SPEC_FIELDS}
    return dumps({**data, "need": spec.need._asdict(), "env": dict(spec.env)})


def load_spec(text: str) -> JobSpec:
    data = _with_tuples(json.loads(text))
    return JobSpec(**{**data, "need": Resources(**data["need"])})


def dump_progress(job: JobRecord) -> str:
    """What only the core reads of a job. Empty for one that has just been queued."""
    data = {name: value for name in _PROGRESS if (value := getattr(job, name))}
    if job.slots:
        data["slots"] = [_slot_data(slot) for slot in job.slots]
    return dumps(data) if data else ""


def load_progress(job: JobRecord, text: str) -> None:
    data = json.loads(text) if text else {}
    job.slots = [_slot(job.id, each) for each in data.pop("slots", ())]
    for name, value in _with_tuples(data).items():
        setattr(job, name, value)


def _slot_data(slot: Slot) -> dict[str, Any]:
    data = {name: value for name, usual in _SLOT_DEFAULTS.items() if (value := getattr(slot, name)) != usual}
    if ending := slot.ending:
        data["ending"] = [
            ending.outcome.value,
            ending.exit_code,
            ending.ended_at,
            ending.detail,
            ending.outputs,
        ]
        data["cause"] = ending.cause
    return data


def _slot(job_id: str, data: dict[str, Any]) -> Slot:
    ending, cause = data.pop("ending", None), reason_from(data.pop("cause", None))
    slot = Slot(job_id=job_id, **_with_tuples(data))
    slot.ending = (
        Ending(Outcome(ending[0]), ending[1], ending[2], ending[3], ending[4], cause) if ending else None
    )
    return slot


def _offer_data(offer: Offer) -> dict[str, Any]:
    return {**_by_name(offer), "capacity": offer.capacity._asdict()}


def _offer(data: dict[str, Any]) -> Offer:
    return Offer(**{**data, "capacity": Resources(**data["capacity"])})


def dump_node(node: NodeRecord) -> str:
    data = {name: getattr(node, name) for name in _NODE_FIELDS}
    return dumps({**data, "offer": _offer_data(node.offer), "state": node.state.value})


def load_node(text: str) -> NodeRecord:
    data = json.loads(text)
    data.pop("is_local", None)  # format 1; a node's site tells what it can do
    data["reason"] = reason_from(data["reason"])
    return NodeRecord(**{**data, "offer": _offer(data["offer"]), "state": NodeState(data["state"])})


def dump_launch(launch: LaunchRecord) -> str:
    order = {**_by_name(launch.order), "offer": _offer_data(launch.order.offer)}
    return dumps({**_by_name(launch), "order": order})


def load_launch(text: str) -> LaunchRecord:
    data = json.loads(text)
    order = LaunchOrder(**{**data["order"], "offer": _offer(data["order"]["offer"])})
    return LaunchRecord(**{**data, "order": order})

"""The submitter's variables, which a job has only on the machine that it was submitted from."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence

from tidemill.controller.context import Context
from tidemill.controller.home.identity import HomeIdentity
from tidemill.model.jobs import Submission

_MAX_KEPT_UNSEALED = 16


def sealed(
    context: Context, variables: Mapping[str, str], submissions: Sequence[Submission]
) -> tuple[str, bytes] | None:
    """None where no job of the submission can run on this machine, so that nothing is kept needlessly."""
    if not variables or not any(any(_are_here(context, each)) for each in submissions):
        return None
    fingerprint = context.identity.derive("variables/" + json.dumps(sorted(variables.items())))
    return fingerprint, context.identity.seal(variables)


def is_certain(context: Context, submission: Submission) -> bool:
    return not submission.spec.image and all(_are_here(context, submission))


def variables_for(context: Context, submission: Submission) -> dict[str, str]:
    found = context.store.sealed_variables(submission.number)
    return dict(_unseal(context.identity, found)) if found else {}


@functools.lru_cache(_MAX_KEPT_UNSEALED)
def _unseal(identity: HomeIdentity, found: bytes) -> Mapping[str, str]:
    return identity.unseal(found)


def _are_here(context: Context, submission: Submission) -> list[bool]:
    """For each pool that it may run in."""
    pools = context.queries.allowed_pools(submission.spec, submission.user, submission.remote)
    return [pool.capabilities.is_controller_host for pool in pools]

"""Stops, starts, tags and terminates instances in batches, although EC2 fails a whole call for one bad id."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.aws.session import Aws, batches

MAX_IDS = 1000
# Calls, beyond the first of each batch, that go to finding bad ids.
MAX_FURTHER_CALLS = 40
NOT_FOUND_CODES = frozenset({"InvalidInstanceID.NotFound", "InvalidInstanceID.Malformed"})
WRONG_STATE = "IncorrectInstanceState"
_ID_CODES = NOT_FOUND_CODES | {WRONG_STATE, "InvalidID", "OperationNotPermitted", "UnsupportedOperation"}
_INSTANCE_ID = re.compile(r"\bi-[0-9a-z]+\b")


def act_on_each(
    aws: Aws, action: str, instance_ids: Sequence[str], ids_key: str = "InstanceIds", **parameters: Any
) -> dict[str, AwsError]:
    """Returns the ids that were refused, with why. An error that is about no id in particular is raised."""
    refused: dict[str, AwsError] = {}
    waiting = list(batches(list(dict.fromkeys(instance_ids)), MAX_IDS))
    calls_left = len(waiting) + MAX_FURTHER_CALLS
    while waiting:
        batch = waiting.pop()
        calls_left -= 1
        try:
            parameters[ids_key] = batch
            aws.call(action, **parameters)
        except AwsError as error:
            named = set(_INSTANCE_ID.findall(error.detail)) & set(batch)
            # Under a policy that is limited by tag, an instance that has lost its tags is denied.
            is_about_ids = error.code in _ID_CODES or (error.code == "UnauthorizedOperation" and named)
            if not is_about_ids or calls_left <= 0:
                raise
            if named or len(batch) == 1:
                refused.update(dict.fromkeys(named or batch, error))
                waiting.extend(batches([one for one in batch if one not in refused], MAX_IDS))
            else:
                waiting.extend(batches(batch, (len(batch) + 1) // 2))
    return refused

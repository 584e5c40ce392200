"""Refuses a job whose bucket cannot be written, before anything is rented for it."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tidemill.aws.s3_errors import S3Error
from tidemill.aws.s3_probes import check_writable
from tidemill.common.s3_address import JOB_PLACEHOLDER, S3Address, output_prefix
from tidemill.controller.buckets.holdings import storage_folder
from tidemill.controller.context import Context
from tidemill.model.spec import Caller, JobSpec

# A script that submits in a loop need not wait for the store each time.
TRUSTED_FOR_S = 2.0


async def check_buckets(context: Context, caller: Caller, spec: JobSpec) -> None:
    if spec.output_to:
        # The job's id is not known yet, so all that it could be must be allowed.
        fixed = spec.output_to.partition(JOB_PLACEHOLDER)[0]
        whole_names = fixed if fixed == spec.output_to else fixed.rpartition("/")[0]
        context.buckets.check_allowed(S3Address.parse(whole_names), caller)
        await _check(
            context, output_prefix(spec.output_to, str(context.store.next_number())), spec.output_to, ""
        )
    # A job that may run elsewhere is not held up, since it may well need no storage.
    if (folder := storage_folder(context)) and runs_only_on_rented_nodes(context, spec.queue, spec.pool):
        await _check(context, folder, str(folder), "The config's `storage` cannot be used. ")


def runs_only_on_rented_nodes(context: Context, queue: str, pool: str) -> bool:
    config = context.config
    names: Sequence[str] = [pool] if pool else config.queues.get(queue, ())
    return bool(names) and all(
        name in config.pools and config.pools[name].capabilities.costs_money for name in names
    )


async def _check(context: Context, folder: S3Address, name: str, preface: str) -> None:
    buckets = context.buckets
    buckets.checked_at = {
        x: at for x, at in buckets.checked_at.items() if time.monotonic() - at < TRUSTED_FOR_S
    }
    if name not in buckets.checked_at:
        try:
            await buckets.call(check_writable, folder)
        except S3Error as error:
            refusal = error.as_refusal()
            raise type(refusal)(f"{preface or f'The outputs cannot go to {name}. '}{refusal}") from None
        buckets.checked_at[name] = time.monotonic()

"""Turns a placed rank into the message that starts it."""

from __future__ import annotations

import time
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from tidemill.common.records import to_json
from tidemill.config.jobs.placeholders import fill_command
from tidemill.controller.agents.environments import recipe_for
from tidemill.controller.context import Context
from tidemill.controller.home.arrival import came_with_home
from tidemill.controller.inputs.pins import pins_of
from tidemill.controller.jobs import inherited_variables
from tidemill.controller.jobs.outputs import outputs_of
from tidemill.core.effects import StartAttempt
from tidemill.model.errors import StoreError
from tidemill.model.jobs import JobRecord
from tidemill.model.nodes import NodeRecord
from tidemill.model.resources import MILLI
from tidemill.model.threads import thread_variables
from tidemill.protocol.messages import Overlay, Start
from tidemill.protocol.recipes import CREDENTIALS, Recipe
from tidemill.store import objects

MAX_SHARED_AGE_S = 1.0  # uv's blobs, for one, may be pruned


class _Shared(NamedTuple):
    """What the jobs of one submission have in common, on nodes of one kind."""

    start: Start
    recipe: Recipe
    users_variables: frozenset[str]  # their names


class StartMessages:
    """The members of an array start in quick succession, so what they share is worked out once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._shared: _Shared | None = None
        self._made_for: tuple[object, ...] = ()
        self._made_at = 0.0

    def forget(self) -> None:
        """After anything that a user did, which may have changed the config, or a job's secrets."""
        self._shared = None

    def make(self, effect: StartAttempt, node: NodeRecord) -> Start:
        job, shared, now = effect.job, self._shared, time.monotonic()
        of = job.submission, job.revision, node.pool, node.site, node.offer.arch
        if shared is None or self._made_for != of or now - self._made_at > MAX_SHARED_AGE_S:
            shared = self._shared = _shared_parts(self._context, effect, node)
            self._made_for, self._made_at = of, now
        return _for_rank(self._context, shared, effect, node)


def _shared_parts(context: Context, effect: StartAttempt, node: NodeRecord) -> _Shared:
    job, spec = effect.job, effect.job.spec
    is_here = context.queries.capabilities_of(node.site).is_controller_host
    is_submitters = not (job.submission.remote or came_with_home(context.home, job.submission))
    inherited = inherited_variables.variables_for(context, job.submission) if is_here else {}
    reads_home = is_here and not objects.in_bucket(context.store.database, [spec.snapshot])
    secrets = _users_secrets(context, job)
    users_variables = frozenset({*spec.env, *secrets, *(() if spec.image else inherited)})
    recipe = recipe_for(context, job, node)
    if spec.environment_plan and not recipe.key:
        secrets.pop(CREDENTIALS, None)
    has_recipe = bool(recipe.key or recipe.workdir)
    recipe = recipe if has_recipe else Recipe()
    start = Start(
        **spec.agent_options(),
        key=effect.slot.key,
        argv=[],
        secrets=secrets,
        inherited=inherited,
        path=spec.local_path if is_here and is_submitters else "",
        scratch_bytes=spec.need.scratch_bytes,
        overlays=[Overlay(recipe.ignored_files)] if recipe.ignored_files and not recipe.key else [],
        in_place=spec.workdir if spec.in_place else "",
        home_blobs=str(context.blobs.directory) if reads_home else "",
        user=job.submission.user,
        environment=to_json(recipe) if has_recipe else "",
        tools=recipe.manifests(),
    )
    return _Shared(start, recipe, users_variables)


def _for_rank(context: Context, shared: _Shared, effect: StartAttempt, node: NodeRecord) -> Start:
    job, slot, granted = effect.job, effect.slot, effect.granted
    spec, store, start = job.spec, context.store, shared.start
    row = store.history.table_row(job.submission.number, job.index) if spec.columns else ()
    argv, row_variables = fill_command(spec, row)
    threads = _threads(effect, argv, shared.users_variables)
    start = start.but(
        key=slot.key,
        argv=[*shared.recipe.launcher, *argv[shared.recipe.launcher_words :]],
        env={**_rendezvous(effect), **threads, **spec.env, **row_variables, **_facts(effect, node)},
        millicpus=granted.millicpus,
        memory_bytes=granted.memory_bytes,
        gpu_devices=list(slot.devices),
        timeout_used_s=job.timeout_used_s,
        inputs=pins_of(context.blobs, spec).of_member(job.index),
        master_port=_port_to_keep(effect),
    )
    if spec.dependencies or spec.resumable or slot.attempt > 1:
        start = _with_earlier_files(context, start, job)
    if spec.engine:
        start = replace(start, secrets={**start.secrets, **_engine_secrets(context, effect)})
    if spec.keep_on_failure_s and (job.failures < spec.retries or (spec.engine and slot.rank)):
        start = replace(start, keep_on_failure_s=None)  # the job would go on after this failure
    return start


def _with_earlier_files(context: Context, start: Start, job: JobRecord) -> Start:
    """Those of the jobs that it comes after, and of its own earlier attempts."""
    spec, store, key = job.spec, context.store, start.key
    earlier = [output for target in spec.dependencies for output in outputs_of(store, target)]
    checkpoint = store.checkpoint(job.id, key.rank) if key.attempt > 1 else ""
    # The work of attempts since its last checkpoint is done again, so their outputs must not be there.
    saved_by = key._replace(attempt=job.checkpoint_attempt)
    goes_on = spec.resumable and saved_by.attempt
    own = store.history.outputs_up_to(saved_by, job.first_kept_attempt) if goes_on else ""
    layers = [checkpoint, own, *(output.manifest for output in earlier)]
    reads_home = start.home_blobs and not objects.in_bucket(store.database, layers)
    return replace(
        start,
        overlays=[*start.overlays, *(Overlay(output.manifest, output.prefix) for output in earlier)],
        checkpoint=checkpoint,
        earlier_outputs=own,
        lacks_outputs=spec.resumable and not spec.in_place and store.history.lost_outputs(saved_by),
        home_blobs=start.home_blobs if reads_home else "",
    )


def _rendezvous(effect: StartAttempt) -> dict[str, str]:
    """What torch.distributed and torchrun read. The user's --env may override it."""
    job = effect.job
    return {
        "MASTER_ADDR": job.hosts[0],
        "MASTER_PORT": str(job.master_port),
        "PET_MASTER_ADDR": job.hosts[0],
        "PET_MASTER_PORT": str(job.master_port),
        "PET_NNODES": str(job.spec.nodes),
        "PET_NODE_RANK": str(effect.slot.rank),
        "PET_NPROC_PER_NODE": str(max(1, len(effect.slot.devices))),
    }


def _port_to_keep(effect: StartAttempt) -> int:
    """Only for the jobs that are likely to use it, since a clash costs an attempt."""
    spec, slot = effect.job.spec, effect.slot
    is_likely = spec.nodes > 1 or spec.engine or slot.devices
    return effect.job.master_port if is_likely and slot.rank == 0 and not spec.hold else 0


def _threads(effect: StartAttempt, argv: list[str], users_own: Container[str]) -> dict[str, str]:
    """An engine holds each of its workers to that worker's share by itself."""
    spec = effect.job.spec
    if spec.engine or not (spec.cpus_stated or spec.array):
        return {}
    return thread_variables(effect.granted.millicpus, argv, len(effect.slot.devices), users_own)


def _facts(effect: StartAttempt, node: NodeRecord) -> dict[str, str]:
    job, granted = effect.job, effect.granted
    return {
        "TIDEMILL_JOB_ID": job.id,
        "TIDEMILL_ATTEMPT": str(effect.slot.attempt),
        "TIDEMILL_INDEX": str(job.index),
        "TIDEMILL_RANK": str(effect.slot.rank),
        "TIDEMILL_NODES": str(job.spec.nodes),
        "TIDEMILL_MAX_NODES": str(job.spec.max_nodes or job.spec.nodes),
        "TIDEMILL_HOSTS": ",".join(job.hosts),
        "TIDEMILL_ADDRESS": node.private_address or node.address,
        "TIDEMILL_INSTANCE_ID": node.instance_id,
        "TIDEMILL_CPUS": f"{granted.millicpus / MILLI:g}",
        "TIDEMILL_GPUS": f"{granted.milligpus / MILLI:g}",
        "TIDEMILL_MEMORY_BYTES": str(granted.memory_bytes),
        **({"TIDEMILL_GIT_COMMIT": job.spec.git_commit} if job.spec.git_commit else {}),
    }


def _users_secrets(context: Context, job: JobRecord) -> dict[str, str]:
    if not job.spec.secrets:
        return {}
    sealed = context.store.sealed_secrets(job.submission.number)
    if sealed is None:
        raise StoreError("its secrets are no longer kept; submit it again")
    return context.identity.unseal(sealed)


def _engine_secrets(context: Context, effect: StartAttempt) -> dict[str, str]:
    """Shared by the ranks of one attempt, so that nobody else can join or use their engine."""
    job = effect.job
    secrets = {"TIDEMILL_JOB_TOKEN": context.identity.derive(f"engine/{job.id}/{effect.slot.attempt}")}
    if job.spec.engine == "dask":
        from tidemill.controller.agents.engine_keys import key_and_certificate

        seed = context.identity.derive(f"engine-key/{job.id}/{effect.slot.attempt}")
        secrets["TIDEMILL_JOB_KEY"] = key_and_certificate(bytes.fromhex(seed))
    return secrets

"""Performs the effects that talk to agents, and posts what agents say as events."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from dataclasses import replace

from tidemill.config.providers import pool_as_launched
from tidemill.config.settings import PoolConfig
from tidemill.controller.agents.funding_messages import funding_message
from tidemill.controller.agents.signing import sign_for_node
from tidemill.controller.agents.starts import StartMessages
from tidemill.controller.buckets.holdings import holds_all_files
from tidemill.controller.buckets.node_route import NodeRoute
from tidemill.controller.context import Context, RecordedCheckpoint
from tidemill.controller.provider_calls import ProviderCalls, as_failure
from tidemill.core import effects, events
from tidemill.files.blobs import BlobError
from tidemill.files.manifest import read_manifest
from tidemill.links import NodeLink
from tidemill.links.interface import LocalTarget, SshTarget, Stream
from tidemill.links.log_mirror import remove_logs
from tidemill.links.room_waits import RoomWait
from tidemill.model.errors import StoreError, TidemillError, UnavailableError
from tidemill.model.jobs import AttemptKey, Ending, Outcome, SavedCheckpoint, Slot
from tidemill.model.logins import HostTarget
from tidemill.model.nodes import NodeRecord
from tidemill.model.offers import SPOT
from tidemill.model.reasons import Why
from tidemill.model.resources import MILLI
from tidemill.protocol import messages
from tidemill.protocol.gpus import describe_missing_gpus
from tidemill.protocol.inputs import InputsCached
from tidemill.protocol.signing import Sign
from tidemill.protocol.usage import MAX_TOTALS_CHARS, UsageReport
from tidemill.protocol.wire import Configure

log = logging.getLogger(__name__)

MAX_HANDSHAKES_AT_ONCE = 32
_RECONNECT_WAIT_S = 5.0
SAVE_USAGE_AFTER_S = 15.0


class NodeLinks:
    def __init__(self, context: Context, calls: ProviderCalls) -> None:
        self._context, self.calls = context, calls
        self.starts = StartMessages(context)
        self._links: dict[str, NodeLink] = {}
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._handshakes = asyncio.Semaphore(MAX_HANDSHAKES_AT_ONCE)
        self._funding: effects.Fund | None = None
        self._saving_usage: asyncio.Task[None] | None = None
        self._edited_limits: messages.NewLimits | None = None
        self._controller_id = secrets.token_hex(8)
        self.outdated: set[str] = set()  # the nodes whose agent would skip options that it does not know

    def connect(self, node: NodeRecord, after_s: float = 0.0) -> None:
        self.disconnect(node.id)
        self._opening[node.id] = self._context.spawn(self._open(node, after_s))

    def disconnect(self, node_id: str) -> None:
        self.outdated.discard(node_id)
        if opening := self._opening.pop(node_id, None):
            opening.cancel()
        if link := self._links.pop(node_id, None):
            link.close()
        self._context.transfers.forget(node_id)

    def close(self) -> None:
        for node_id in [*self._opening, *self._links]:
            self.disconnect(node_id)
        self._funding = None

    def start(self, effect: effects.StartAttempt) -> None:
        node = self._context.queries.nodes.get(effect.slot.node_id)
        if node is None or node.id not in self._links or node.id in self.outdated:
            return
        # A restored home may hold a log of this name, which would be continued.
        remove_logs(self._context.home.logs_dir, effect.slot.key)
        capabilities = self._context.queries.capabilities_of(node.site)
        if effect.job.spec.hold and capabilities.owns_machines:
            name = f"{effect.slot.rank}.{effect.job.spec.name or effect.job.spec.hold}"
            self._context.spawn(self.calls.set_name(node.site, node.instance_id, name))
        try:
            start = self.starts.make(effect, node)
            if start.image and not capabilities.is_controller_host:
                self._context.spawn(self._log_in_and_start(node.site, effect.slot, start))
            else:
                self._links[node.id].send(start)
        except Exception as error:  # or else the rank would count as running for ever
            if not isinstance(error, StoreError):
                log.exception("Job %s could not be started.", effect.job.id)
            ending = Ending(Outcome.ERROR, None, time.time(), str(error))
            self._context.post(events.AttemptEnded(node.id, effect.slot.key, ending))

    async def _log_in_and_start(self, site: str, slot: Slot, start: messages.Start) -> None:
        try:
            login = await self.calls.call(site, lambda provider: provider.registry_login(start.image))
            start = replace(start, registry_login=login)
        except Exception as error:  # only passed on, since the node may have the image, or a login of its own
            start = replace(start, registry_problem=as_failure(error).message)
        if (link := self._links.get(slot.node_id)) and not (slot.stop_asked or slot.ending):
            link.send(start)

    def send(self, node_id: str, message: messages.Order) -> None:
        if link := self._links.get(node_id):
            link.send(message)

    def keep_usage(self, report: UsageReport) -> None:
        """It is saved with its rank's ending, or else a little later with all the others."""
        self._context.store.usage.note(report)
        if self._saving_usage is None or self._saving_usage.done():
            self._saving_usage = self._context.spawn(self._save_usage())

    async def _save_usage(self) -> None:
        await asyncio.sleep(SAVE_USAGE_AFTER_S)
        with contextlib.suppress(StoreError):  # later reports replace them
            self._context.store.usage.save()

    def set_limits(self, limits: messages.NewLimits) -> None:
        self._edited_limits = limits
        for node_id in self._links:
            self.tell_limits(node_id)

    def tell_limits(self, node_id: str) -> None:
        if self._edited_limits:
            self.send(node_id, self._edited_limits)

    def retry_hosts(self) -> None:
        """New work often follows a repair."""
        if any(pool.capabilities.has_hosts for pool in self._context.config.pools.values()):
            for link in self._links.values():
                link.retry_soon()

    async def follow_host(self, node: NodeRecord) -> None:
        """The config may name another way to it by now."""
        with contextlib.suppress(TidemillError):
            pool = pool_as_launched(node.pool, self._context.store.node_settings(node.launch_id))
            target = await self._target(node, pool)
            if link := self._links.get(node.id):
                link.target = target

    def fund(self, effect: effects.Fund) -> None:
        self._funding = effect
        for node_id in self._links:
            self.tell_funding(node_id)

    def tell_funding(self, node_id: str) -> None:
        node, funding, now = self._context.queries.nodes.get(node_id), self._funding, time.time()
        if node and funding and self._context.queries.capabilities_of(node.site).costs_money:
            self.send(node_id, funding_message(funding, node, self._context.queries.nodes, now))

    async def open_session(self, node_id: str, key: AttemptKey | None, at_once: bool) -> Stream:
        if node_id not in self._links:
            raise UnavailableError(f"{node_id} is not connected yet. Try again shortly.")
        try:
            return await self._links[node_id].open_session(key, at_once)
        except OSError as error:
            raise UnavailableError(f"{node_id} cannot be reached ({error}). Try again shortly.") from error

    async def _open(self, node: NodeRecord, after_s: float) -> None:
        await asyncio.sleep(after_s)
        context = self._context
        try:
            pool = pool_as_launched(node.pool, context.store.node_settings(node.launch_id))
            target = await self._target(node, pool)
        except Exception as error:
            context.post(events.LinkLost(node.id, as_failure(error).message))
            del self._opening[node.id]
            self.connect(node, _RECONNECT_WAIT_S)
            return
        policy = pool.policy()
        settings = Configure(
            code="",
            node_id=node.id,
            capacity_memory_bytes=node.memory_bytes or node.offer.capacity.memory_bytes,
            setup=pool.setup or "",
            capacity_disk_bytes=node.offer.capacity.scratch_bytes,
            is_spot=node.offer.market == SPOT,
            lease_s=policy.lease_s if pool.capabilities.has_lease else None,
            hold_results_s=policy.hold_results_s,
            max_log_bytes=context.config.max_log_bytes,
            max_output_bytes=context.config.max_output_bytes,
            epoch=context.queries.restore_epoch,
            controller_id=self._controller_id,
            owns_machine=pool.capabilities.owns_machines,
            is_controller_host=pool.capabilities.is_controller_host,
            is_shared=pool.capabilities.has_hosts,
            lost_after_s=node.lost_after_s,
            known_nodes=tuple(n.instance_id for n in context.queries.nodes.values() if n.site == node.site)
            if node.offer.host
            else (),
        )
        listener = _Listener(context, self, node)
        route = NodeRoute(context, node, lambda: node.id in self.outdated)
        link = NodeLink(
            target,
            settings,
            context.blobs,
            context.home.logs_dir,
            listener,
            self._handshakes,
            context.space,
            route,
        )
        del self._opening[node.id]
        self._links[node.id] = link
        link.start()

    async def _target(self, node: NodeRecord, pool: PoolConfig) -> LocalTarget | SshTarget | HostTarget:
        access = await self.calls.call(node.site, lambda provider: provider.access(pool, node.instance_id))
        if access.local_directory:
            return LocalTarget(access.local_directory)
        if access.host:
            return access.host

        async def console_host_keys() -> list[str]:
            return (await self.calls.console(node.site, node.instance_id)).host_keys

        assert access.ssh_key
        pinned = self._context.home.path / "host-keys" / node.instance_id
        pinned.parent.mkdir(exist_ok=True)
        return SshTarget(
            node.address,
            access.ssh_port,
            access.ssh_user,
            access.ssh_key,
            pinned,
            console_host_keys,
            node.launch_secret,
        )


class _Listener:
    def __init__(self, context: Context, links: NodeLinks, node: NodeRecord) -> None:
        self._context, self._links, self._node = context, links, node

    def preparing(self) -> None:
        self._context.post(events.AgentPreparing(self._node.id))

    def ready(self, hello: messages.Hello) -> None:
        lacks_options = not set(hello.start_fields).issuperset(messages.START_FIELDS)
        outdated = lacks_options or hello.protocol_version != messages.PROTOCOL_VERSION
        (self._links.outdated.add if outdated else self._links.outdated.discard)(self._node.id)
        shares_gpus = self._context.queries.capabilities_of(self._node.site).is_controller_host
        if outdated and shares_gpus and not (self._node.held_by or self._node.is_retiring):
            self._links.calls.mark_outdated(self._node.site, self._node.instance_id)
        self._links.tell_funding(self._node.id)
        self._links.tell_limits(self._node.id)  # they may have been edited while it connected
        now, ages_s = time.time(), zip(hello.known, hello.ended_ages_s, strict=False)
        ready = events.AgentReady(
            self._node.id,
            hello.memory_bytes,
            hello.known,
            outdated,
            self._missing_gpus(hello) or hello.problem,
            ended_at={key: now - age_s for key, age_s in ages_s if age_s is not None},
            power_offs=[now - age_s for age_s in hello.power_off_ages_s],
            lost_after_s=hello.lost_after_s,
            warning=hello.warning,
            kept=hello.kept,
        )
        self._context.post(ready)

    def failed(self, detail: str) -> None:
        self._context.post(events.AgentFailed(self._node.id, detail))

    def superseded(self) -> None:
        self._context.post(events.Superseded(self._node.id))

    def lost(self, detail: str) -> None:
        self._context.transfers.forget(self._node.id)
        self._context.post(events.LinkLost(self._node.id, detail))
        if self._node.offer.host:
            self._context.spawn(self._links.follow_host(self._node))

    def ran_elsewhere(self, key: AttemptKey) -> bool:
        slot = self._context.queries.running_slot(key)
        node_id = slot.node_id if slot else self._context.store.history.node_id_of(key)
        return node_id not in (None, self._node.id)

    def log_grew(self, key: AttemptKey) -> None:
        self._context.log_changes.fire(key.job_id)

    def ended(self, message: messages.Ended, *, log_sizes: tuple[int, int] = (0, 0)) -> None:
        key = message.key
        ended_at = time.time() - message.age_s
        is_whole = self._is_whole(key, message.outputs)
        if not (is_whole and self._keep_checkpoint(key, message.checkpoint, ended_at)):
            self.lost("its results are collected again")
            asyncio.get_running_loop().call_soon(self._links.connect, self._node, _RECONNECT_WAIT_S)
            return
        ending = Ending(
            *(Outcome(message.outcome), message.exit_code, ended_at, message.detail, message.outputs),
            checkpoint_problem=message.checkpoint_problem,
            result_problem=message.result_problem,
            command_s=message.command_s,
            usage=message.usage[:MAX_TOTALS_CHARS],
            stdout_bytes=log_sizes[0],
            stderr_bytes=log_sizes[1],
        )
        self._context.post(events.AttemptEnded(self._node.id, key, ending, kept_s=message.kept_s))

    def checkpointed(self, message: messages.Checkpointed) -> None:
        self._keep_checkpoint(message.key, message.manifest, time.time())

    def waits_for_room(self, wait: RoomWait) -> None:
        self._context.post(events.DiskWaitChanged(self._node.id, wait.key, wait.what, wait.size_bytes))

    def transferring(self, message: messages.Transferring) -> None:
        self._context.transfers.note(self._node.id, message)

    def usage_reported(self, message: UsageReport) -> None:
        if self._started_at(message.key) is not None:
            self._links.keep_usage(message)

    def gpus_reported(self, message: messages.GpuReport) -> None:
        node = self._node
        busy = {x.index: Why.GPU_BUSY(node=node.id, gpu=x.name, detail=x.detail) for x in message.busy}
        self._context.post(events.GpusReported(node.id, busy, message.number))

    def keep_ended(self, message: messages.KeepEnded) -> None:
        self._context.post(events.KeepEnded(self._node.id, message.key))

    def scale_wanted(self, message: messages.ScaleWanted) -> None:
        self._context.post(events.ScaleAsked(message.key, message.ranks))

    def spot_notice(self, message: messages.SpotNotice) -> None:
        self._context.post(events.SpotNoticed(self._node.id))

    def inputs_cached(self, message: InputsCached) -> None:
        self._context.post(events.InputsCached(self._node.id, frozenset(message.ids)))

    async def sign(self, message: Sign) -> list[str]:
        return await sign_for_node(self._context, self._node.id, message)

    def _missing_gpus(self, hello: messages.Hello) -> str:
        """They do not matter to jobs that asked for none."""
        node, queries = self._node, self._context.queries
        if (
            queries.capabilities_of(node.site).has_fixed_size
            or node.id not in queries.nodes
            or hello.gpus >= node.offer.capacity.milligpus // MILLI
        ):
            return ""
        are_needed = queries.node_status(node.id).used.milligpus
        return describe_missing_gpus(f"a {node.offer.instance_type}", hello.gpus) if are_needed else ""

    def _started_at(self, key: AttemptKey) -> float | None:
        """None unless the rank runs on this node: a node speaks only for its own."""
        slot = self._context.queries.running_slot(key)
        return slot.started_at if slot and slot.node_id == self._node.id else None

    def _is_whole(self, key: AttemptKey, manifest: str) -> bool:
        """During a very long transfer, its first blobs could have been pruned as unused."""
        started_at = self._started_at(key) if manifest else None
        if started_at is None or self._context.blobs_pruned_at < started_at:
            return True
        return holds_all_files(self._context, manifest)

    def _keep_checkpoint(self, key: AttemptKey, manifest: str, at: float) -> bool:
        if not manifest or self._started_at(key) is None:
            return True
        try:
            if not self._is_whole(key, manifest):
                return False
            size_bytes = read_manifest(self._context.blobs, manifest).total_bytes
            self._context.store.save_checkpoint(key, manifest)
            self._context.recorded_checkpoints.append(RecordedCheckpoint(key, manifest, time.time()))
        except (StoreError, OSError, BlobError) as error:
            log.warning("Cannot record a checkpoint of job %s: %s", key.job_id, error)
            return False
        self._context.post(events.CheckpointKept(key, SavedCheckpoint(manifest, size_bytes, at)))
        return True

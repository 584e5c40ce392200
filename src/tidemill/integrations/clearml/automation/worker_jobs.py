"""Starts and ends one worker's job at a time, for the inherited `spin_up_worker` and `spin_down_worker`."""

from __future__ import annotations

import logging
import os
import time
from contextlib import suppress
from functools import cached_property

from tidemill.client.client import Client
from tidemill.client.local_controller.starting import StoppedError
from tidemill.common.waiting import Backoff, polls
from tidemill.integrations.clearml import fleet, launching
from tidemill.integrations.clearml.credentials import SECRET_VARIABLES, ClearmlAccess
from tidemill.integrations.clearml.scaling import STALLED_AFTER_S
from tidemill.integrations.clearml.server import ClearmlServer
from tidemill.integrations.clearml.worker_groups import PoolOptions, WorkerGroup, is_local_pool, notes_on
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import UnavailableError
from tidemill.model.reasons import Reason, Why

LAUNCH_TIMEOUT_S = 180.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 1.0
_NO_MACHINE_SOON = (Why.SOLD_OUT, Why.AWAITS_PAUSED_POOL, Why.QUOTA, Why.HOURLY_BUDGET)


class WorkerJobs:
    def __init__(self, options: PoolOptions) -> None:
        self.options = options
        self.server: ClearmlServer | None = None  # the scaler's, which keeps its token fresh
        self._rented: set[str] = set()
        self._warnings: set[str] = set()

    @cached_property
    def client(self) -> Client:
        client = Client()
        client.connection.hidden_variables.update(SECRET_VARIABLES)
        return client

    def warn_once(self, logger: logging.Logger, file: ClearmlFile, api_host: str | None) -> None:
        for text in notes_on(file, self.options, api_host or ""):
            if text not in self._warnings:
                self._warnings.add(text)
                logger.warning("%s", text)

    def start(self, file: ClearmlFile, id_prefix: str, access: ClearmlAccess) -> str:
        """`file` has one queue and one resource. Returns the instance's id, once it runs."""
        (queue,), (name,), client = file.queues, file.resources, self.client
        is_local = is_local_pool(self.options, {pool.name: pool.provider for pool in client.status().pools})
        group = WorkerGroup(file, queue, name, self.options, is_local, id_prefix)
        if not self.options.pool:
            client.register_pool(group.pool, group.pool_settings)
        secrets = launching.worker_secrets(file, access, self.server.token if self.server else access.token)
        (job_id,) = launching.submit(client.connection, group.spec, secrets, 1, os.urandom(16).hex())
        try:
            instance_id = self._wait_for_instance(group, job_id)
        except BaseException:
            with suppress(UnavailableError):
                client.cancel(job_id)
            raise
        self._rented.add(instance_id)
        return instance_id

    def _wait_for_instance(self, group: WorkerGroup, job_id: str) -> str:
        began = time.monotonic()
        for _ in polls(LAUNCH_TIMEOUT_S, Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)):
            (job,) = (j for j in fleet.worker_jobs(self.client, [group], [job_id]) if j.view.id == job_id)
            if job.instance_id and job.node and (job.node.address or job.view.state == "running"):
                return job.instance_id
            is_refused = Reason(job.view.reason_code or "", job.view.reason_fields or {}).has(
                *_NO_MACHINE_SOON
            )
            if not job.is_live or (is_refused and time.monotonic() - began > STALLED_AFTER_S):
                break
        raise UnavailableError(f"Job {job_id} got no machine: {job.view.reason or job.view.state}")

    def end(self, instance_id: str) -> bool:
        """False if that machine is not Tidemill's."""
        with suppress(StoppedError):
            for node in self.client.nodes():
                ids = {job_id: (node.instance_id, f"{node.instance_id}-{job_id}") for job_id in node.jobs}
                if job_ids := [job_id for job_id, names in ids.items() if instance_id in names]:
                    self.client.cancel(*job_ids)
                    self._rented.add(instance_id)
        is_rented = instance_id in self._rented
        self._rented.discard(instance_id)
        return is_rented

"""The five calls that an autoscaler makes to a ClearML server."""

from __future__ import annotations

import base64
import http.client
import json
import math
import os
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tidemill.config.tls import client_context
from tidemill.integrations.clearml.credentials import ClearmlAccess
from tidemill.model.errors import InputError, UnavailableError

CALL_TIMEOUT_S = 15.0
MAX_REPLY_BYTES = 64 << 20
MAX_MESSAGE_CHARS = 200
_PAUSED_TAG = "force_workers:off"  # agents take nothing from such a queue


class ServerError(UnavailableError):
    """ClearML gave no usable answer. That says nothing about its queues or workers."""


class CredentialsRefusedError(ServerError):
    """ClearML does not accept the credentials."""


@dataclass(frozen=True)
class Queue:
    id: str
    tasks: tuple[str, ...]  # those that a worker could take now


@dataclass(frozen=True)
class ListedWorker:
    is_busy: bool
    queue_ids: frozenset[str]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would hand the credentials to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class ClearmlServer:
    def __init__(self, access: ClearmlAccess) -> None:
        self.access = access
        self.token = access.token
        self._renew_at = -math.inf
        self._opener = urllib.request.build_opener(
            _NoRedirects, urllib.request.HTTPSHandler(context=_tls(access.verify))
        )

    def queues(self, names: Collection[str]) -> dict[str, Queue]:
        """Those of these names that exist."""
        request = {
            "name": "^(" + "|".join(map(re.escape, names)) + ")$",
            "only_fields": ["id", "name", "tags", "entries"],
            "search_hidden": True,
        }
        with self._parsing_reply():
            return {
                queue["name"]: Queue(queue["id"], _available_tasks(queue))
                for queue in self._call("queues.get_all", request)["queues"]
                if queue["name"] in names
            }

    def create_queue(self, name: str) -> None:
        self._call("queues.create", {"name": name})

    def workers(self) -> dict[str, ListedWorker]:
        with self._parsing_reply():
            return {
                worker["id"]: ListedWorker(
                    bool(worker.get("task")), frozenset(queue["id"] for queue in worker.get("queues") or ())
                )
                for worker in self._call("workers.get_all", {})["workers"]
            }

    def unregister(self, worker_id: str) -> None:
        self._call("workers.unregister", {"worker": worker_id})

    def _call(self, endpoint: str, request: dict[str, Any]) -> Any:
        if time.time() < self._renew_at:
            try:
                return self._send(endpoint, request, f"Bearer {self.token}")
            except CredentialsRefusedError:
                pass
        self._log_in()
        return self._send(endpoint, request, f"Bearer {self.token}")

    def _log_in(self) -> None:
        keys = base64.b64encode(f"{self.access.access_key}:{self.access.secret_key}".encode()).decode()
        authorization = f"Bearer {self.token}" if self.access.token else f"Basic {keys}"
        with self._parsing_reply():
            token = self._send("auth.login", {}, authorization)["token"]
            if not re.fullmatch(r"[!-~]+", token):
                raise ValueError
        self.token = token
        # Half-way, so that an outage seldom outlasts a token that only itself can renew.
        self._renew_at = (time.time() + _expiry(token)) / 2

    def _send(self, endpoint: str, request: dict[str, Any], authorization: str) -> Any:
        host = self.access.api_host
        headers = {"Authorization": authorization, "Content-Type": "application/json"}
        call = urllib.request.Request(f"{host}/{endpoint}", json.dumps(request).encode(), headers)
        try:
            with self._opener.open(call, timeout=CALL_TIMEOUT_S) as reply:
                body = reply.read(MAX_REPLY_BYTES)
        except urllib.error.HTTPError as error:
            with error:
                answer = f"{error.code} {_message(error)}"
            if error.code == http.client.UNAUTHORIZED:
                raise CredentialsRefusedError(
                    f"ClearML at {host} refuses the credentials ({answer}). Create new ones in its settings."
                ) from None
            cure = " Check that this is its API server." if error.code in (301, 302, 308, 404, 405) else ""
            raise ServerError(f"ClearML at {host} answered {endpoint} with {answer}.{cure}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", None) or "it hung up or timed out"
            raise ServerError(f"Cannot reach ClearML at {host}: {cause}.") from None
        with self._parsing_reply():
            return json.loads(body)["data"]

    @contextmanager
    def _parsing_reply(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ServerError(
                f"{self.access.api_host} does not answer as ClearML does. Check that this is its API server."
            ) from None


def _available_tasks(queue: dict[str, Any]) -> tuple[str, ...]:
    if _PAUSED_TAG in (queue.get("tags") or ()):
        return ()
    tasks = (entry["task"] for entry in queue.get("entries") or ())
    return tuple(str(task["id"] if isinstance(task, dict) else task) for task in tasks)


def _expiry(token: str) -> float:
    try:
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    except (ValueError, LookupError, TypeError):
        return math.inf


def _message(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.loads(error.read(MAX_REPLY_BYTES))["meta"]["result_msg"])[:MAX_MESSAGE_CHARS]
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
        return str(error.reason)[:MAX_MESSAGE_CHARS]


def _tls(verify: bool | str) -> ssl.SSLContext:
    context = client_context()
    if verify is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif isinstance(verify, str):
        try:
            context.load_verify_locations(**{"capath" if os.path.isdir(verify) else "cafile": verify})
        except OSError:
            raise InputError(f"{verify} is not a PEM certificate. Correct verify_certificate.") from None
    return context

"""Runs a controller and its listeners on one event loop, until it stops."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import signal
import socket

from tidemill.api.access import Authenticator
from tidemill.api.app import create_app
from tidemill.api.calls import AppState
from tidemill.api.dashboard_file import DashboardFile
from tidemill.api.endpoint import LOOPBACK, MAX_PORT, Endpoint
from tidemill.api.listeners import Listeners, bind_private
from tidemill.api.middleware import Middleware
from tidemill.api.replies import race
from tidemill.api.tokens import TokenFile
from tidemill.config.home import Home
from tidemill.controller.home import arrival
from tidemill.controller.runtime import Controller
from tidemill.model.errors import InputError
from tidemill.schema.views import DownReport

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class ApiServer:
    def __init__(
        self, controller: Controller, home: Home, endpoint: Endpoint | None, requests_per_s: float
    ) -> None:
        self._controller = controller
        self._home = home
        self._endpoint = endpoint
        self._listeners = Listeners()
        self._url = ""
        self._opening = asyncio.Lock()
        access = Authenticator(TokenFile(home.path), endpoint.names if endpoint else ())
        self._cookies, self._dashboard = access.cookies, DashboardFile(home.path, access)
        self._middleware = Middleware(access, requests_per_s, controller.sync, arrival.owner_name(home))
        controller.machine_watch.last_request_at = self._middleware.last_request_at
        self.app = create_app(AppState(controller, access, self._middleware, self._dashboard_url))

    async def run(self, *, until_idle: bool) -> DownReport | None:
        """Returns the report of its own `down`, if it ran until it was idle. A signal hides a clean one."""
        signalled = self._stop_on_signals()
        tcp = self._endpoint.bind() if self._endpoint else None
        path = self._home.socket_path
        try:
            await self._listeners.add(self._middleware.wrap(self.app, trusted=True), bind_private(path))
            if self._endpoint and tcp:
                await self._listen(self._endpoint, tcp)
            elif self._cookies and (former := self._bind_former_port()):
                await self._listen(LOOPBACK, former)
            log.info("The controller of %s is ready.", self._home.path)
            report = await self._controller.run(until_idle=until_idle)
            if report is None or report.unconfirmed:
                return report
            await race(self._middleware.let_downloads_end(), signalled.wait())
            return None if signalled.is_set() else report
        finally:
            path.unlink(missing_ok=True)
            self._listeners.stop_accepting()
            await self._middleware.close()
            await self._listeners.hang_up()

    def _stop_on_signals(self) -> asyncio.Event:
        signalled = asyncio.Event()

        def stop() -> None:
            signalled.set()
            self._controller.stop()

        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop)
        return signalled

    async def _listen(self, endpoint: Endpoint, listener: socket.socket) -> None:
        await self._listeners.add(self._middleware.wrap(self.app, trusted=False), listener, endpoint.tls)
        self._url = endpoint.url(listener.getsockname()[1])
        log.info("Listening on %s", self._url)

    async def _dashboard_url(self) -> str:
        async with self._opening:
            if not self._url:
                listener = self._bind_former_port() or LOOPBACK.bind()
                self._dashboard.port = listener.getsockname()[1]
                self._dashboard.save()
                await self._listen(LOOPBACK, listener)
        return self._url

    def _bind_former_port(self) -> socket.socket | None:
        if not 0 < (port := self._dashboard.port) <= MAX_PORT:
            return None
        try:
            return dataclasses.replace(LOOPBACK, address=(LOOPBACK.host, port)).bind()
        except InputError:
            log.warning("The dashboard's port %d is taken. `tidemill dashboard` opens it on another.", port)
            self._cookies.entries.clear()  # an open page may have sent its cookie to whoever is there now
            self._dashboard.save()
            return None

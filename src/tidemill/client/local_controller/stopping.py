"""Asks a running controller to take its fleet down."""

from __future__ import annotations

from tidemill.client.connection import Connection
from tidemill.client.local_controller import starting
from tidemill.schema import views, wire

PROBE_TIMEOUT_S = 15.0
DOWN_TIMEOUT_S = 1200.0


def ask_down(connection: Connection) -> views.DownReport:
    """Returns once the home's own controller has exited too."""
    from tidemill.client.local_controller.restarting import has_exited

    connection.close()  # an idle channel may be to a controller that is no more
    pid = connection.call("GET", "/status", timeout_s=PROBE_TIMEOUT_S, resend=False)["pid"]
    if not connection.url:
        starting.mark_down(connection.home)
    reply = connection.call("POST", "/down", timeout_s=DOWN_TIMEOUT_S, resend=False)
    connection.close()
    report = wire.view_from_json(views.DownReport, reply)
    if not connection.url:
        starting.mark_down(connection.home)
        if not has_exited(pid):
            report.unconfirmed.append(f"the controller (process {pid}) has not exited")
    return report

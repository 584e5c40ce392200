import asyncio
from types import SimpleNamespace

import pytest

from tidemill.cli import transfer_display
from tidemill.cli.transfer_display import TransferDisplay, transfer_in
from tidemill.common import progress
from tidemill.common.attempt_key import AttemptKey
from tidemill.common.progress import DOWNLOAD, UPLOAD, Meter, Progress
from tidemill.controller.agents.transfer_progress import TransferProgress
from tidemill.model.reasons import Why, combined
from tidemill.protocol import progress_reports
from tidemill.protocol.framing import Decoder, encode

MIB = 1 << 20


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (progress, transfer_display):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_the_rate_counts_only_what_moved_lately(clock):
    meter = Meter(UPLOAD, "snapshot", 100 * MIB)
    meter.skip(50 * MIB)
    meter.advance(10 * MIB)
    clock.now = 2
    assert str(meter.read()) == "uploading the snapshot: 60 MiB of 100 MiB at 5 MiB/s, 8s left"
    meter.advance(-4 * MIB)
    clock.now = 8
    assert str(meter.read()) == "uploading the snapshot: 56 MiB of 100 MiB at 0 B/s"


def test_a_nodes_transfer_is_the_jobs_reason_while_it_lasts(monkeypatch):
    monkeypatch.setattr(progress_reports, "REPORT_EVERY_S", 0.01)
    key, table = AttemptKey("7", 1, 0), TransferProgress()
    job = SimpleNamespace(slots=[SimpleNamespace(node_id="n1", key=key)])

    def report(message):
        table.note("n1", Decoder().feed(encode(message))[0].message)

    async def transfer():
        with progress_reports.reporting(key, Meter(DOWNLOAD, "inputs", 4 * MIB), report) as meter:
            meter.skip(MIB)
            await asyncio.sleep(0.02)
            return table.reasons(job)

    [reason] = asyncio.run(transfer())
    assert str(reason) == "n1 is downloading the inputs: 1 MiB of 4 MiB at 0 B/s"
    assert table.reasons(job) == []
    for shown in (reason, combined(Why.RELEASED(), reason)):
        view = SimpleNamespace(reason_code=shown.code, reason_fields=shown.fields)
        assert transfer_in(view) == Progress(DOWNLOAD, "inputs", MIB, 4 * MIB, 0)


def test_a_log_gets_a_line_now_and_then_and_none_for_checkpoints(clock):
    notes = []
    display = TransferDisplay(SimpleNamespace(is_terminal=False, note=notes.append))
    for what in ("outputs", "checkpoint"):
        for clock.now in range(25):
            display.show(f"{what} {clock.now}", Progress(UPLOAD, what, 1, 2, 3), since=0)
        display.end()
    assert notes == ["outputs 2", "outputs 12", "outputs 22"]

import json
from pathlib import Path

import pytest

from tidemill.common.attempt_key import AttemptKey
from tidemill.protocol import messages, wire
from tidemill.protocol.framing import HEADER, MAX_BODY_BYTES, Decoder, ProtocolError, encode

KEY = AttemptKey("7.2", 1, 0)
ENDED = messages.Ended(KEY, "exited", 3, 0.5, "why", "o", "c")
# What version-1.frames holds. Agents that are still running speak it, so that file never changes.
VERSION_1 = [
    wire.Open("session", KEY),
    wire.Configure("code", "n1", 1 << 30, "setup", True, 900.0, 60.0, 10, 20),
    wire.Preparing(),
    wire.SetupFailed("why"),
    wire.Retiring(),
    wire.Ping(),
    wire.Pong(),
    wire.Abort(KEY, "error", "why"),
    wire.LogsGrew(KEY, 1, 2),
    wire.Finished(ENDED, 1, 2),
    wire.ReadLog(KEY, "stdout", 1, 2),
    wire.LogPart(),
    wire.WhichMissing(["d"]),
    wire.Missing(["d"]),
    wire.Fetch(["d"]),
    wire.Put(),
    wire.BlobPart("d", True),
    wire.Done(),
    wire.Refused("why", True),
    messages.Start(KEY, ["a", "\udcff"], {"A": "ü"}, gpu_devices=[1], overlays=[messages.Overlay("m", "p")]),
    messages.Stop(KEY),
    messages.Release(KEY),
    messages.Funding(None, {"ada": 1.5}),
    messages.Hello(1, 1 << 30, 2, [KEY]),
    messages.Checkpointed(KEY, "m"),
    messages.ScaleWanted(KEY, 3),
    messages.SpotNotice("why"),
]


def raw(document):
    text = json.dumps(document).encode()
    return HEADER.pack(1, len(text), 0) + text


def test_version_1_stays_readable_however_it_is_split():
    data = (Path(__file__).parent / "version-1.frames").read_bytes()
    decoder = Decoder()
    frames = [frame for at in range(len(data)) for frame in decoder.feed(data[at : at + 1])]
    assert frames == [(message, b"\0body") for message in VERSION_1]


def test_what_is_written_is_read_back():
    assert [frame.message for frame in Decoder().feed(b"".join(map(encode, VERSION_1)))] == VERSION_1


def test_what_a_later_version_adds_is_skipped():
    data = raw(["Novelty", {}]) + raw(["Stop", {"key": ["7.2", 1, 0], "gently": True}])
    assert Decoder().feed(data) == [(messages.Stop(KEY), b"")]


@pytest.mark.parametrize(
    "data",
    [
        b"Welcome to Ubuntu",
        HEADER.pack(1, 1 << 31, 0),
        HEADER.pack(1, 2, MAX_BODY_BYTES + 1),
        HEADER.pack(1, 1, 0) + b"{",
        raw(["Stop", {}]),
        raw(["Stop", []]),
        raw([[], {}]),
        raw(["Stop", {"key": ["../x", 1, 0]}]),
        raw(["Stop", {"key": ["1", "/", 0]}]),
        raw(["ScaleWanted", {"key": ["1", 1, 0], "ranks": "3"}]),
    ],
)
def test_nonsense_is_refused(data):
    with pytest.raises(ProtocolError):
        Decoder().feed(data)

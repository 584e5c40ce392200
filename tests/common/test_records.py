from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import pytest

import tidemill
from tests.support import require
from tidemill.common.records import ShapeError, from_peer, from_stored, to_json


class Colour(str, Enum):
    RED = "red"


class Size(NamedTuple):
    width: int = 0
    height: int = 0


@dataclass
class Part:
    colour: Colour
    size: Size = field(default_factory=Size)


@dataclass
class Whole:
    name: str
    parts: tuple[Part, ...] = ()
    spare: Part | None = None
    sizes: list[Size] = field(default_factory=list)
    weights: Mapping[str, float | None] = field(default_factory=dict)


@pytest.mark.parametrize("read", [from_peer, from_stored])
def test_what_is_written_is_read_back_with_its_types(read):
    part = Part(Colour.RED, Size(1, 2))
    whole = Whole("caf\udce9", (part,), part, [Size(3, 4)], {"a": None, "b": 0.5})
    data = json.loads(to_json(whole).encode("ascii"))
    assert data["spare"] == {"colour": "red", "size": {"width": 1, "height": 2}}
    assert repr(read(Whole, data)) == repr(whole)


def test_an_unknown_key_is_skipped_from_a_peer_but_not_lost_from_the_store():
    assert from_peer(Whole, {"name": "a", "novelty": 1}) == Whole("a")
    with pytest.raises(ShapeError, match="novelty"):
        from_stored(Whole, {"name": "a", "novelty": 1})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a", "must be an object"),
        ({}, "missing .* 'name'"),
        ({"name": None}, ".name must be a string"),
        ({"name": "a", "parts": "a"}, ".parts must be a list"),
        (
            {"name": "a", "spare": {"colour": "red", "size": {"width": "1"}}},
            ".spare.size.width must be a whole",
        ),
        ({"name": "a", "weights": {"a": "1"}}, ".weights must be a number"),
    ],
)
def test_a_wrong_shape_is_refused_with_its_place(data, message):
    with pytest.raises(ShapeError, match=message):
        from_peer(Whole, data)


def test_the_oldest_python_of_a_node_understands_the_annotations_of_every_message():
    python = os.environ.get("TIDEMILL_TEST_PYTHON39")
    require(python, "needs TIDEMILL_TEST_PYTHON39")
    script = (
        "from tidemill.common.records import _reader; from tidemill.protocol.framing import _TYPES;"
        "print(*(name for name, cls in _TYPES.items() if _reader(cls, True)))"
    )
    source = Path(tidemill.__file__).parent.parent
    assert "Start" in subprocess.check_output([python, "-B", "-c", script], cwd=source, text=True).split()

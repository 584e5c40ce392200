"""Times and deletions, as layers are stacked and as they pass between clocks."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidemill.files.layers import merge_layers
from tidemill.files.manifest import FILE, FOLDER, Entry, Manifest, ManifestError
from tidemill.files.times import STEP_NS, ClockShift


def file(path, content="a", at=None):
    return Entry(path, FILE, 0o644, 1, content * 64, modified_ns=at)


def test_times_and_deletions_are_stored_beside_rows_of_the_released_form():
    manifest = Manifest([file("a", at=-5), file("b")], deleted={"c": "c" * 64}, as_of_ns=7)
    assert Manifest.from_bytes(manifest.to_bytes()) == manifest
    assert json.loads(manifest.to_bytes())["entries"][0] == ["a", "file", 0o644, 1, "a" * 64, ""]


@pytest.mark.parametrize(
    "fields",
    [{"times": []}, {"times": ["1"]}, {"times": [1 << 63]}, {"deleted": {"../a": "*"}}, {"deleted": 1}],
)
def test_damaged_times_and_deletions_are_refused(fields):
    document = json.loads(Manifest([file("a")]).to_bytes())
    with pytest.raises(ManifestError):
        Manifest.from_bytes(json.dumps({**document, **fields}).encode())


def test_a_deletion_spares_a_file_that_was_edited_and_a_folder_that_holds_more():
    folders = [Entry("emptied", FOLDER), Entry("added", FOLDER)]
    earlier = [file("same"), file("edited"), file("emptied/a"), file("added/a"), *folders]
    outputs = Manifest(deleted={entry.path: entry.content for entry in earlier})
    now = Manifest([*(e for e in earlier if e.path != "edited"), file("edited", "b"), file("added/b")])
    assert set(merge_layers(now, [(outputs, "")])) == {"edited", "added", "added/b"}
    assert set(merge_layers(now, [(outputs, "member.0")])) == set(now.by_path)


def test_an_output_is_dated_before_an_edit_that_its_job_never_saw():
    outputs = Manifest([file("first", at=30_000), file("second", at=40_000)], as_of_ns=10_000)
    assert merge_layers(Manifest([file("input", at=10_000)]), [(outputs, "")])["second"].modified_ns == 40_000
    tree = merge_layers(Manifest([file("input", at=20_000)]), [(outputs, "")])
    assert tree["first"].modified_ns < tree["second"].modified_ns < tree["input"].modified_ns == 20_000


TIMES = st.integers(-10 * STEP_NS, 10 * STEP_NS)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(TIMES, min_size=1, max_size=8, unique=True).map(sorted), TIMES, st.integers(0, STEP_NS))
def test_whatever_the_nodes_clock_says_order_holds_and_new_files_are_newest(times, now_ns, later_ns):
    entries = [file(str(time_ns), at=time_ns) for time_ns in times]
    shift = ClockShift(entries, now_ns)
    on_node = [entry.modified_ns for entry in shift.to_node(entries)]
    assert on_node == sorted(set(on_node))
    assert on_node[-1] < now_ns
    assert [shift.from_node(time_ns) for time_ns in on_node] == times
    assert shift.from_node(now_ns + later_ns) > times[-1]
    assert on_node == times or times[-1] >= now_ns

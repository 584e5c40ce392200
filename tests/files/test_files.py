import hashlib
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidemill.files import manifest as manifest_module
from tidemill.files.blobs import BlobError, BlobStore, BlobWriter, is_digest
from tidemill.files.extract import extract
from tidemill.files.layers import prefixed
from tidemill.files.manifest import FILE, FOLDER, SYMLINK, Entry, Manifest, ManifestError

DATA = b"data"
DIGEST = hashlib.sha256(DATA).hexdigest()


def file(path, mode=0o644):
    return Entry(path, FILE, mode, len(DATA), DIGEST)


def source(digest):
    return [DATA]


def test_a_blob_is_there_only_if_whole_and_right(tmp_path):
    store = BlobStore(tmp_path)
    with pytest.raises(BlobError), store.writer(DIGEST) as writer:
        writer.write(b"other")
    with pytest.raises(KeyError), store.writer(DIGEST) as writer:
        writer.write(DATA)
        raise KeyError
    assert (list(tmp_path.iterdir()), store.missing([DIGEST, DIGEST])) == ([], [DIGEST])
    assert store.add_bytes(DATA) == store.add_file(store.path(DIGEST)) == DIGEST
    assert list(tmp_path.iterdir()) == [store.path(DIGEST)]


@pytest.mark.parametrize("name", ["", "../" + DIGEST[3:], DIGEST.upper(), DIGEST + "\n", None])
def test_only_a_digest_names_a_blob(tmp_path, name):
    with pytest.raises(BlobError):
        BlobStore(tmp_path).path(name)


def test_pruning_spares_what_is_kept_or_was_asked_for(tmp_path):
    store = BlobStore(tmp_path)
    kept, asked, stale = digests = [store.add_bytes(data) for data in (b"1", b"2", b"333")]
    for digest in digests:
        os.utime(store.path(digest), (0, 0))
    store.missing([asked])
    unfinished = store.writer()
    assert store.prune({kept}, older_than_s=60) == 3
    assert store.missing(digests) == [stale]
    store.prune(set(), older_than_s=0)
    assert store.has(unfinished.commit())


def test_version_1_of_a_manifest_stays_readable():
    data = b'{"manifest":1,"entries":[["a\\udcff","file",493,4,"%s",""]]}' % DIGEST.encode()
    manifest = Manifest.from_bytes(data)
    assert manifest == Manifest([file("a\udcff", 0o755)])
    assert (manifest.to_bytes(), manifest.digests(), manifest.total_bytes) == (data, {DIGEST}, 4)


@pytest.mark.parametrize(
    "entries",
    [
        *(
            [file(path)]
            for path in ("", "/a", "../a", "a/../b", "a//b", "a/", ".", "a\0", "\ud800", "x" * 256)
        ),
        [file("\udcc3\udcbc")],  # the bytes of "ü", spelled another way
        [file("a"), file("a")],
        [Entry("a", SYMLINK, target="/etc"), file("a-b"), file("a/passwd")],
        [Entry("a", SYMLINK)],
        [Entry("a", "device")],
        [Entry("a", FILE, digest="../x")],
        [Entry("a", FOLDER, mode="755")],
        [Entry(5, FOLDER)],
    ],
)
def test_an_unsafe_manifest_is_refused(entries):
    for times in ({}, {"times": [1] * len(entries)}):  # dated files are checked all at once
        with pytest.raises(ManifestError):
            Manifest.from_bytes(json.dumps({"manifest": 1, "entries": entries, **times}).encode())


def test_checking_files_all_at_once_is_as_strict_as_checking_each():
    odd = [None, True, 1.0, -1, 0o4755, 1 << 63, "", "a", "/a", "é", DIGEST.upper(), DIGEST[1:] + "é", [1]]
    good = file("good")._replace(modified_ns=1)

    def outcome(check, entry):
        try:
            return sorted(check([good, entry]), key=repr)
        except ManifestError as error:
            return str(error)

    for entry in (good._replace(**{field: value}) for field in Entry._fields for value in odd):
        each = outcome(lambda entries: map(manifest_module._checked, entries), entry)
        assert outcome(manifest_module._all_checked, entry) == each, entry


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff", b'{"manifest":2}', b'{"manifest":1,"entries":[3]}'])
def test_other_content_is_no_manifest(data):
    with pytest.raises(ManifestError):
        Manifest.from_bytes(data)


def test_the_number_of_files_is_limited(monkeypatch):
    monkeypatch.setattr(manifest_module, "MAX_ENTRIES", 1)
    with pytest.raises(ManifestError, match="more than 1 files"):
        Manifest([file("a"), file("b")])


def test_modes_links_and_odd_names_survive(tmp_path):
    odd = "d/-a b\n*"
    entries = [file(odd, 0o4755), Entry("empty", FOLDER, 0o750), Entry("link", SYMLINK, target="../nowhere")]
    assert extract(prefixed(Manifest(entries).entries, "x/y"), source, tmp_path) == [f"x/y/{odd}", "x/y/link"]
    root = tmp_path / "x/y"
    assert ((root / odd).read_bytes(), (root / odd).stat().st_mode & 0o7777) == (DATA, 0o755)
    assert ((root / "empty").stat().st_mode & 0o777, os.readlink(root / "link")) == (0o750, "../nowhere")


def test_the_hook_keeps_replaces_or_writes_beside(tmp_path):
    for name in ("keep", "replace", "beside", "folder"):
        (tmp_path / name).write_text("mine")
    answers = {"keep": None, "replace": "replace", "beside": "beside.new", "folder": None}
    manifest = Manifest(map(file, ["keep", "replace", "beside", "folder/a/b"]))
    written = extract(manifest.entries, source, tmp_path, on_conflict=lambda entry, path: answers[path.name])
    assert written == ["beside.new", "replace"]
    assert [(tmp_path / name).read_text() for name in ("keep", "beside", "folder")] == ["mine"] * 3
    assert [path.name for path in sorted(tmp_path.iterdir()) if path.read_bytes() == DATA] == written
    with pytest.raises(ManifestError):
        extract(manifest.entries, source, tmp_path, on_conflict=lambda entry, path: "../out")


def test_damaged_content_replaces_nothing(tmp_path):
    (tmp_path / "a").write_text("mine")
    with pytest.raises(BlobError):
        extract([file("a")], lambda digest: [b"wrong"], tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(PATHS, st.sampled_from(["file", "folder", "", "/a"])), max_size=6))
def test_no_series_of_extractions_writes_outside(tmp_path_factory, steps):
    base = tmp_path_factory.mktemp("escape")
    outside = base / "outside"
    outside.mkdir()
    (outside / "a").write_text("precious")
    for path, kind in steps:
        link = Entry(path, SYMLINK, target=f"{outside}{kind}")
        extract(
            Manifest([{"file": file(path), "folder": Entry(path, FOLDER)}.get(kind, link)]).entries,
            source,
            base / "in",
        )
        assert os.path.lexists(base / "in" / path)
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("a", "precious")]


def test_blobs_that_are_committed_together_are_all_synced_before_any_is_named(tmp_path, monkeypatch):
    store, named_at_sync = BlobStore(tmp_path), []
    writers = [store.writer() for _ in range(50)]
    for number, writer in enumerate(writers):
        writer.write(b"%d" % number)
        writer.finish()
    monkeypatch.setattr(
        os, "fsync", lambda _: named_at_sync.append(any(map(is_digest, os.listdir(tmp_path))))
    )
    BlobWriter.commit_all(writers)
    assert named_at_sync == [False] * 50
    assert [store.path(writer.digest).read_bytes() for writer in writers] == [b"%d" % n for n in range(50)]
    assert len(os.listdir(tmp_path)) == 50

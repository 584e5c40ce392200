import os

import pytest

from tidemill.files import blobs, file_systems
from tidemill.files.blobs import BlobError, BlobStore, digest_of
from tidemill.files.incoming import IncomingBlobs, drop_idle_partials, drop_partials

MIB = 1 << 20
DATA = os.urandom(2 * MIB)
DIGEST = digest_of([DATA])


@pytest.fixture
def store(tmp_path):
    return BlobStore(tmp_path)


def sending(store, start, end, data=DATA):
    incoming = IncomingBlobs(store)
    incoming.begin(DIGEST, len(DATA), start)
    incoming.write(data[start:end])
    return incoming


def test_a_connection_that_was_cut_unawares_cannot_harm_the_blob_that_another_completes(store):
    stale = sending(store, 0, 1000)
    fresh = sending(store, 600, None)
    fresh.end()
    stale.write(b"late and wrong")
    stale.close()
    assert (os.listdir(store.directory), store.path(DIGEST).read_bytes()) == ([DIGEST], DATA)


def test_a_gap_or_a_wrong_byte_drops_the_part(store):
    sending(store, 0, 1000).close()
    assert store.partial_sizes() == {DIGEST: 1000}
    with pytest.raises(BlobError, match="only 1000 bytes"):
        sending(store, 1001, None)
    sending(store, 0, 1000, bytes(1000)).close()
    with pytest.raises(BlobError, match="has the digest"):
        sending(store, 1000, None).end()
    assert os.listdir(store.directory) == []


def test_a_part_goes_when_it_is_given_up_or_old_or_in_the_way(store, monkeypatch):
    arriving = sending(store, 0, 1000)
    drop_idle_partials(store)
    arriving.close()
    drop_idle_partials(store, keep={DIGEST})
    store.prune(set(), 0)
    assert store.partial_sizes() == {DIGEST: 1000}
    drop_idle_partials(store)
    assert store.partial_sizes() == {}

    arriving = sending(store, 0, 1000)
    drop_partials(store, [DIGEST])
    arriving.close()
    assert store.partial_sizes() == {}

    sending(store, 0, 1000).close()
    monkeypatch.setattr(blobs, "RESUMABLE_FOR_S", -1)
    store.prune(set(), 0)
    assert store.partial_sizes() == {}


def test_each_file_is_synced_on_a_file_system_that_is_not_known(tmp_path, monkeypatch):
    paths, synced = [tmp_path / str(number) for number in range(100)], []
    for path in paths:
        path.touch()
    monkeypatch.setattr(file_systems, "PLAIN_FILE_SYSTEMS", ())
    monkeypatch.setattr(os, "fsync", synced.append)
    file_systems.sync_paths(paths)
    assert len(synced) == 100

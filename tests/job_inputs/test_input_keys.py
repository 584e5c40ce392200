"""Keys that S3 takes and MinIO does not, and what a node may have signed."""

from types import SimpleNamespace

import pytest

from tidemill.aws.s3 import S3Object
from tidemill.common.s3_address import S3Address
from tidemill.controller.home.pruning import digests_in_use
from tidemill.controller.inputs.access import addresses_of_input
from tidemill.controller.inputs.pins import Pins, store_pins
from tidemill.controller.inputs.s3_sources import pin_s3
from tidemill.files.blobs import BlobStore
from tidemill.files.manifest import read_manifest
from tidemill.model.errors import InputError
from tidemill.model.inputs import InputSummary
from tidemill.model.spec import JobSpec
from tidemill.protocol.signing import ObjectRequest, Sign, SigningError


class Listing:
    def __init__(self, *paths):
        self._objects = [S3Object(f"set/{path}", 1, '"e"') for path in sorted(paths)]

    def list(self, prefix):
        return self._objects

    def look_up(self, address):
        return None

    def sign(self, method, address, query, headers):
        return f"signed {address}"


@pytest.mark.parametrize(
    ("paths", "words"),
    [
        (["../up"], "`..`"),
        (["a/../../up"], "`..`"),
        (["./a"], "`..`"),
        (["/etc/passwd"], "empty or too long"),
        (["a//b"], "empty or too long"),
        (["folder/"], "empty or too long"),
        (["x" * 256], "empty or too long"),
        (["line\nbreak"], "control character"),
        (["a", "a b", "a.txt", "a/b"], "where the object 'set/a' is a file"),
    ],
)
def test_a_key_that_is_no_plain_path_is_refused(tmp_path, paths, words):
    with pytest.raises(InputError) as caught:
        pin_s3(Listing("fine", *paths), BlobStore(tmp_path), S3Address("bkt", "set/"))
    assert words in str(caught.value)


def test_a_node_may_only_read_its_own_members_input(tmp_path):
    blobs, s3 = BlobStore(tmp_path), Listing("a")
    pin = pin_s3(s3, blobs, S3Address("bkt", "set"))
    other = type(pin)("other", "s3", "s3://bkt/other", 1, 1)
    summary = InputSummary(*store_pins(blobs, Pins([pin, other], {"data": [0, 1]})))
    context = SimpleNamespace(blobs=blobs, buckets=SimpleNamespace(s3=s3, check_allowed=lambda *_: None))
    job = SimpleNamespace(
        id="1.0", index=0, spec=JobSpec((), inputs=("data={n}",), input_summary=summary), submission=None
    )

    def sign(request, input_id=pin.id):
        return addresses_of_input(context, job, Sign(1, None, [request], input_id))

    assert sign(ObjectRequest("GET", "s3://bkt/set/a")) == ["signed s3://bkt/set/a"]
    for arguments in [
        [ObjectRequest("PUT", "s3://bkt/set/a")],
        [ObjectRequest("GET", "s3://bkt/set-private/a")],
        [ObjectRequest("GET", "s3://bkt/set/../a")],
        [ObjectRequest("GET", "s3://bkt/set/a", {"acl": ""})],
        [ObjectRequest("GET", "s3://bkt/other"), "other"],
    ]:
        with pytest.raises(SigningError):
            sign(*arguments)
    needed = {summary.record, pin.manifest, *read_manifest(blobs, pin.manifest).digests()}
    assert needed <= digests_in_use(blobs, {summary.manifest})

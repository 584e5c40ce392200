"""Files that go between a client and a bucket directly. The client needs no credentials for it."""

from dataclasses import dataclass, field

from starlette.responses import Response

from tidemill.api.calls import Call, Routes, authorise
from tidemill.api.replies import BYTES, reply
from tidemill.api.tokens import USER, VIEWER
from tidemill.files.blobs import is_digest
from tidemill.model.errors import InputError
from tidemill.protocol.objects import MAX_OBJECTS_AT_ONCE, Location, Upload
from tidemill.protocol.signing import ObjectRequest
from tidemill.schema import wire

MAX_OBJECT_BYTES = 5 << 40
MAX_BODY_BYTES = 4 << 20

routes = Routes("buckets")


@dataclass
class FilesOfManifest:
    manifest: str
    digests: list[str]


@dataclass
class FilesToUpload:
    sizes: dict[str, int]  # by digest
    queues: list[str] = field(default_factory=list)  # of the jobs that name no pool
    pools: list[str] = field(default_factory=list)


@dataclass
class UploadPlan:
    missing: list[str]
    uploads: list[Upload]


@dataclass
class RequestsToSign:
    requests: list[ObjectRequest]


def _check_count(count: int) -> None:
    if count > MAX_OBJECTS_AT_ONCE:
        raise wire.TooLargeError(f"Ask for at most {MAX_OBJECTS_AT_ONCE:,} objects at a time.")


def _check_digests(digests: list[str]) -> None:
    if not all(map(is_digest, digests)):
        raise InputError("Each digest must be a SHA-256 in lower-case hex.")


@routes.add("POST /bucket/locations", VIEWER, takes=FilesOfManifest, gives=list[Location])
async def locate_objects(call: Call) -> Response:
    """Where those files of a manifest are that the controller keeps in a bucket."""
    wanted = await call.read(FilesOfManifest)
    _check_count(len(wanted.digests))
    _check_digests([wanted.manifest, *wanted.digests])
    return reply(await call.service.buckets.locate(wanted.manifest, wanted.digests))


@routes.add("POST /bucket/uploads", USER, takes=FilesToUpload, gives=UploadPlan)
async def plan_uploads(call: Call) -> Response:
    """What `storage` lacks, and what to send next. With no uploads, send what is missing to /blobs."""
    wanted = await call.read(FilesToUpload)
    _check_count(len(wanted.sizes))
    _check_digests(list(wanted.sizes))
    if not all(0 <= size <= MAX_OBJECT_BYTES for size in wanted.sizes.values()):
        raise InputError("An object has from 0 bytes to 5 TiB.")
    return reply(
        UploadPlan(*await call.service.buckets.plan_uploads(wanted.queues, wanted.pools, wanted.sizes))
    )


@routes.add("POST /bucket/signatures", VIEWER, takes=RequestsToSign, gives=BYTES)
async def sign_requests(call: Call) -> Response:
    """A line with a signed address for each request. They are secrets. To write needs the role user."""
    requests = (await call.read(RequestsToSign, MAX_BODY_BYTES)).requests
    _check_count(len(requests))
    if any(each.method != "GET" for each in requests):
        authorise(call, USER)
    return Response("\n".join(await call.service.buckets.sign(requests)), media_type=BYTES)

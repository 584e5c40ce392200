"""Gives a node the addresses at which it may read one of its job's inputs."""

from __future__ import annotations

from tidemill.aws.s3_errors import S3Error
from tidemill.common.s3_address import S3Address
from tidemill.controller.context import Context
from tidemill.controller.inputs.pins import pins_of
from tidemill.controller.inputs.s3_sources import version_with
from tidemill.files.checksums import ASK_FOR_CHECKSUM
from tidemill.files.http_client import escaped
from tidemill.model.errors import TidemillError
from tidemill.model.jobs import JobRecord
from tidemill.protocol.inputs import WEB, PinnedInput
from tidemill.protocol.signing import ObjectRequest, Sign, SigningError


def addresses_of_input(context: Context, job: JobRecord, message: Sign) -> list[str]:
    """Blocks. Raises SigningError."""
    try:
        pins = pins_of(context.blobs, job.spec)
        pin = next((each for each in pins.of_member(job.index).values() if each.id == message.input_id), None)
        if pin is None or not all(_only_reads(request, pin) for request in message.requests):
            raise SigningError(f"job {job.id} has no such input")
        if pin.kind == WEB:
            address = context.identity.unseal(pins.sealed_addresses[pin.id].encode())["address"]
            return [escaped(address)] * len(message.requests)
        context.buckets.check_allowed(S3Address.parse(pin.source), job.submission)
        return [_sign(context, pin, request) for request in message.requests]
    except (TidemillError, ValueError) as error:
        raise SigningError(str(error), may_pass=isinstance(error, S3Error) and error.is_transient) from None


def _only_reads(request: ObjectRequest, pin: PinnedInput) -> bool:
    return (
        request.method == "GET"
        and (request.url.startswith(pin.source) if pin.is_folder else request.url == pin.source)
        and request.query.keys() <= {"partNumber"}
        and request.headers in ({}, ASK_FOR_CHECKSUM)
    )


def _sign(context: Context, pin: PinnedInput, request: ObjectRequest) -> str:
    """A version is named only where it must be, since that takes a permission of its own."""
    s3, address, query = context.buckets.s3, S3Address.parse(request.url), request.query
    if request.earlier_etag:
        if not (version := pin.version or version_with(s3, address, request.earlier_etag)):
            return ""
        query = {**query, "versionId": version}
    return s3.sign("GET", address, query, request.headers)

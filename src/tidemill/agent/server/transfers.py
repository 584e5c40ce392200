"""Serves the connections that carry bulk data: blobs in and out, and logs out."""

from __future__ import annotations

import asyncio
import contextlib
import os

from tidemill.agent.attempts.disk_admission import DiskAdmission, DiskFullError
from tidemill.agent.context import NodeContext
from tidemill.common.outcome import Outcome
from tidemill.files.blobs import BlobError
from tidemill.files.disk import is_disk_full_error
from tidemill.files.incoming import drop_partials
from tidemill.files.transfer import receive_blobs, send_blobs
from tidemill.protocol import wire
from tidemill.protocol.channel import Channel, expect
from tidemill.protocol.framing import MAX_BODY_BYTES, ProtocolError, encode
from tidemill.protocol.objects import FetchObjects, KeepBlobs, SendObjects
from tidemill.protocol.signing import Signed


async def serve_blobs(context: NodeContext, disk: DiskAdmission, channel: Channel) -> None:
    try:
        await _answer_requests(context, disk, channel)
    except ConnectionError:
        raise
    except DiskFullError as error:
        await channel.send(wire.Refused(str(error), True, error.outcome == Outcome.NODE_FULL))
    except BlobError as error:
        await channel.send(wire.Refused(str(error), is_damaged=True))
    except OSError as error:
        is_full = is_disk_full_error(error)
        await channel.send(wire.Refused(str(error), is_full, is_full and not disk.is_node_new))
    # The sender reads the refusal only once it has sent everything.
    while True:
        await channel.receive()


async def _answer_requests(context: NodeContext, disk: DiskAdmission, channel: Channel) -> None:
    storage, objects = context.storage, None
    with contextlib.ExitStack() as upload:
        while True:
            request = (await channel.receive()).message
            if isinstance(request, wire.WhichMissing):
                upload.enter_context(storage.adding())
                # However long the upload takes, the link then counts on them until its Start arrives.
                upload.callback(storage.pin, request.digests)
                missing = await asyncio.to_thread(storage.missing, request.digests)
                await channel.send(wire.Missing(missing, storage.blobs.partial_sizes(request.resumable)))
            elif isinstance(request, wire.Abandon):
                await asyncio.to_thread(drop_partials, storage.blobs, request.digests)
                await channel.send(wire.Done())
            elif isinstance(request, wire.AskForRoom):
                async for _ in disk.until_room(request.size_bytes):
                    await channel.send(wire.NoRoomYet())
                await channel.send(wire.Done())
            elif isinstance(request, wire.Fetch):
                with storage.sending(request.digests):
                    await send_blobs(channel, request.digests, storage.blobs, request.offsets)
            elif isinstance(request, KeepBlobs):
                upload.enter_context(storage.sending(request.digests))
                upload.callback(storage.pin, request.digests)
                await channel.send(wire.Missing(await asyncio.to_thread(storage.missing, request.digests)))
            elif isinstance(request, (SendObjects, FetchObjects)):
                from tidemill.agent.server.objects import ObjectServer  # most agents never use a bucket

                objects = objects or ObjectServer(context, disk, channel)
                await objects.serve(request)
            elif not isinstance(request, Signed):  # which may come after its transfer has ended
                expect(request, wire.Put)
                await receive_blobs(channel, storage.blobs)
                await channel.send(wire.Done())


def _read_part(path: str, offset: int, size: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), min(size, MAX_BODY_BYTES), offset)
    return b""


async def serve_logs(context: NodeContext, channel: Channel) -> None:
    while True:
        request = expect((await channel.receive()).message, wire.ReadLog)
        if request.stream not in wire.STREAMS or request.offset < 0:
            raise ProtocolError("there is no such log")
        path = context.layout.log(request.key, request.stream)
        offset, end = request.offset, request.offset + request.size
        while offset < end and (part := await asyncio.to_thread(_read_part, path, offset, end - offset)):
            await channel.send_encoded(encode(wire.LogPart(), part))
            offset += len(part)
        await channel.send(wire.Done())

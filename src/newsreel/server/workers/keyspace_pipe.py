"""The keyspace of a `serve` without etcd, which its first broker lends to its other workers.

They use the same `RemoteKeyspace` as consumers do, and this only carries its requests. Each has one
end of a socket pair, so no other process can reach it.
"""

import asyncio
import contextlib
import itertools
import socket
import struct
from collections.abc import AsyncIterator

import msgspec

from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.keyspace.served import RemoteKeyspace, serve_all_keys
from newsreel.model.errors import NewsreelError, UnavailableError, rebuild_error

# A call's id, and the size of the request or answer that follows.
_HEADER = struct.Struct("<QI")


class _Answer(msgspec.Struct, array_like=True):
    value: bytes = b""
    error: str = ""
    message: str = ""


async def lend_keyspace(mirror: Mirror, pipe: socket.socket) -> None:
    """Until the other end closes."""
    reader, writer = await asyncio.open_connection(sock=pipe)
    calls: set[asyncio.Task[None]] = set()

    async def answer(call: int, request: bytes) -> None:
        try:
            outcome = _Answer(await serve_all_keys(mirror, request))
        except NewsreelError as error:
            outcome = _Answer(error=type(error).__name__, message=str(error))
        _send(writer, call, msgspec.msgpack.encode(outcome))

    try:
        async for call, request in _frames(reader):
            calls.add(task := asyncio.create_task(answer(call, request)))
            task.add_done_callback(calls.discard)
    finally:
        for task in calls:
            task.cancel()
        writer.close()


@contextlib.asynccontextmanager
async def borrowed_keyspace(pipe: socket.socket) -> AsyncIterator[RemoteKeyspace]:
    reader, writer = await asyncio.open_connection(sock=pipe)
    waiting: dict[int, asyncio.Future[bytes]] = {}
    ids = itertools.count()

    async def receive() -> None:
        async for call, answer in _frames(reader):
            if (answered := waiting.get(call)) is not None and not answered.done():
                answered.set_result(answer)

    async def send(request: bytes, _writes: bool, seconds: float) -> bytes:
        call = next(ids)
        waiting[call] = asyncio.get_running_loop().create_future()
        _send(writer, call, request)
        try:
            async with asyncio.timeout(seconds):
                answer = msgspec.msgpack.decode(await waiting[call], type=_Answer)
        except TimeoutError:
            raise UnavailableError(
                f"the first worker, which holds the keyspace, gave no answer in {seconds:g} s."
            ) from None
        finally:
            del waiting[call]
        if answer.error:
            raise rebuild_error(answer.error, answer.message, {})
        return answer.value

    keyspace, receiving = RemoteKeyspace(send), asyncio.create_task(receive())
    try:
        yield keyspace
    finally:
        await keyspace.close()
        receiving.cancel()
        writer.close()


def _send(writer: asyncio.StreamWriter, call: int, body: bytes) -> None:
    if not writer.is_closing():
        writer.write(_HEADER.pack(call, len(body)) + body)


async def _frames(reader: asyncio.StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            call, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
            yield call, await reader.readexactly(size)

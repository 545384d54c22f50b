"""A client that was told to use TLS never shows its token in the clear."""

import asyncio

import msgspec
import pytest

from newsreel.client.journals import JournalClient, source_of
from newsreel.model.errors import UnavailableError
from newsreel.wire import messages as wire
from newsreel.wire.auth.tls import server_context
from newsreel.wire.frames import PREAMBLE, FrameReader, encode_frame

OPERATIONS = {
    "call": lambda client: client.head("rides"),
    "append": lambda client: client.append("rides", b"x"),
    "read": lambda client: anext(client.read("rides", follow=True)),
}


class Redirector(asyncio.Protocol):
    """Takes any token, and sends every other call to `url`."""

    def __init__(self, url, redirected):
        self.url, self.redirected = url, redirected
        self.reader = FrameReader(msgspec.msgpack.Decoder(wire.ToBroker))

    def connection_made(self, transport):
        self.transport = transport
        transport.write(PREAMBLE)

    def data_received(self, data):
        for message in self.reader.feed(data):
            answer = wire.Pong()
            if isinstance(message, wire.Authorize):
                answer = wire.Result(message.id, msgspec.Raw(msgspec.msgpack.encode(None)))
            elif isinstance(message, wire.Call):
                answer = wire.Failure(message.id, "MovedError", "moved", {"url": self.url})
                self.redirected.put_nowait(message)
            self.transport.write(encode_frame(answer))


@pytest.mark.parametrize("operation", OPERATIONS)
async def test_no_redirect_leads_from_https_to_http(secrets, operation):
    loop, redirected, in_the_clear = asyncio.get_running_loop(), asyncio.Queue(), []
    plain = await asyncio.start_server(lambda *ends: in_the_clear.append(ends), "127.0.0.1", 0)
    target = f"http://127.0.0.1:{plain.sockets[0].getsockname()[1]}"
    tls = server_context(secrets.cert_file, secrets.key_file, None)
    secure = await loop.create_server(
        lambda: Redirector(target, redirected), "127.0.0.1", 0, ssl=tls
    )
    url = f"https://127.0.0.1:{secure.sockets[0].getsockname()[1]}"
    async with plain, secure, JournalClient(url, credentials=secrets.credentials()) as client:
        outcome = asyncio.ensure_future(OPERATIONS[operation](client))
        async with asyncio.timeout(60):
            for _ in range(2):
                await redirected.get()
        # It has come back, where following would have taken it away. Now let it give up.
        source_of(client).timeout = 0.1
        with pytest.raises(UnavailableError, match="has no TLS"):
            await outcome
    assert not in_the_clear

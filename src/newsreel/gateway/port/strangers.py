"""All that another user of the machine gets from a server that serves only its own."""

import asyncio
import contextlib
import os
import urllib.parse

from newsreel.gateway.port import probes, refusals
from newsreel.model.errors import ForbiddenError, NewsreelError, UnavailableError

# In HTTP and in gRPC, where Gazette has the one code UNAUTHENTICATED for all whom it refuses.
_STATUSES: dict[type[NewsreelError], tuple[int, int]] = {
    ForbiddenError: (403, 16),
    UnavailableError: (503, 14),
}


class Stranger(asyncio.Protocol):
    """Refuses a connection in its own protocol, so that none of its bytes reach a door."""

    def __init__(self, user: int | None, ready: probes.Verdict) -> None:
        self.left = asyncio.Event()
        self._error = _error(user)
        self._http_status, self._grpc_status = _STATUSES[type(self._error)]
        self._ready = ready
        self._start = b""
        self._answer = self._answer_start

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def connection_lost(self, exc: Exception | None) -> None:
        self.left.set()

    def pause_writing(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._answer(data)

    def _answer_start(self, data: bytes) -> None:
        self._start += data
        if self._start.startswith(refusals.HTTP2):
            from h2.config import H2Configuration
            from h2.connection import H2Connection

            self._http2 = H2Connection(H2Configuration(client_side=False))
            self._http2.initiate_connection()
            self._answer = self._answer_calls
            self._answer(self._start)
        elif not refusals.HTTP2.startswith(self._start):
            self._transport.write(
                refusals.all_but_probes(self._start, self._error, self._http_status, self._ready)
            )
            # The caller closes. Doing so here, with its request unread, would lose the answer.
            self._answer = lambda data: None

    def _answer_calls(self, data: bytes) -> None:
        from h2.events import RequestReceived
        from h2.exceptions import H2Error

        headers = {
            ":status": "200",
            "content-type": "application/grpc",
            "grpc-status": str(self._grpc_status),
            "grpc-message": urllib.parse.quote(str(self._error)),
        }
        with contextlib.suppress(H2Error):
            for event in self._http2.receive_data(data):
                if isinstance(event, RequestReceived):
                    self._http2.send_headers(event.stream_id, headers.items(), end_stream=True)
        self._transport.write(self._http2.data_to_send())


def _error(user: int | None) -> NewsreelError:
    rule = f"this server has no keys, so it serves only the user who runs it, uid {os.geteuid()}"
    remedy = (
        "To serve others, start `newsreel serve` or `consume` with --auth-keys-file, or with "
        "--insecure if all of them are trusted."
    )
    if user is None:
        # The server may only have been short of files for a moment, so clients try again.
        return UnavailableError(f"{rule}, and it cannot tell whose this connection is. {remedy}")
    return ForbiddenError(f"{rule}, and you are uid {user}. Connect as that user. {remedy}")

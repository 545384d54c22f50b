"""What the port says to a caller that it will not serve, in the protocol that the caller spoke."""

import http

from newsreel.gateway.port.probes import LIVE, READY, Verdict, answer
from newsreel.model.errors import InvalidInputError, NewsreelError, UnavailableError
from newsreel.wire.frames import MAGIC, PREAMBLE, encode_frame
from newsreel.wire.messages import Failure

HTTP2 = b"PRI * HTTP/2.0"
# A fatal handshake_failure.
TLS_ALERT = bytes([21, 3, 3, 0, 2, 2, 40])


def full(start: bytes, limit: int) -> bytes:
    message = f"the server has {limit} connections. Try again soon, or raise its --max-connections."
    return _refusal(start, UnavailableError(message), 503)


def in_the_clear(start: bytes, ready: Verdict) -> bytes:
    error = InvalidInputError("this server uses TLS. Reach it as https://.")
    return all_but_probes(start, error, 400, ready)


def all_but_probes(start: bytes, error: NewsreelError, status: int, ready: Verdict) -> bytes:
    for path in (LIVE, READY):
        if start.startswith(f"GET {path} ".encode()):
            return _http(*answer(path, ready))
    return _refusal(start, error, status)


def _refusal(start: bytes, error: NewsreelError, status: int) -> bytes:
    if start[:1] == MAGIC[:1]:
        return PREAMBLE + encode_frame(Failure(0, type(error).__name__, str(error), {}))
    return _http(status, str(error))


def _http(status: int, message: str) -> bytes:
    return (
        f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\nContent-Type: text/plain\r\n"
        f"Content-Length: {len(message) + 1}\r\nConnection: close\r\n\r\n{message}\n"
    ).encode()

"""Whether a connection has a request under way that was admitted, whatever its protocol."""

import contextlib
import contextvars
import time
from collections.abc import Iterator


class Presence:
    def __init__(self) -> None:
        self._requests = 0
        self._idle_since = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._requests else time.monotonic() - self._idle_since

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._idle_since = time.monotonic()


# The port sets it before it makes a transport, whose callbacks and their tasks all inherit it.
presence: contextvars.ContextVar[Presence] = contextvars.ContextVar("presence")

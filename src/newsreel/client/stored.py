"""Reads fragments straight from their store, ahead of the caller and off the loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor

from newsreel.model.fragment import Fragment
from newsreel.model.values import Chunk

# For all of a process's readers together. Each takes half of what is left, and at least the least.
_READ_AHEAD_BYTES = 512 << 20
_LEAST_READ_AHEAD_BYTES = 1 << 20
_BYTES_PER_THREAD = 32 << 20


class _Budget:
    def __init__(self) -> None:
        self._left = _READ_AHEAD_BYTES
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def share(self) -> Iterator[int]:
        with self._lock:
            taken = max(_LEAST_READ_AHEAD_BYTES, self._left // 2)
            self._left -= taken
        try:
            yield taken
        finally:
            with self._lock:
                self._left += taken


_budget = _Budget()


async def read_pieces(pieces: Iterator[bytes], offset: int) -> AsyncGenerator[Chunk]:
    """What a blocking read gives from `offset` on."""
    while piece := await asyncio.to_thread(next, pieces, b""):
        yield Chunk(offset, piece)
        offset += len(piece)


async def read_stored(fragments: list[Fragment], offset: int, end: int) -> AsyncGenerator[Chunk]:
    """The bytes from `offset` to `end`, which the fragments must cover."""
    # Only a client that reads history pays for importing the codecs and stores.
    from newsreel.store.read_ahead import read_ahead

    urls = {(fragment.store, fragment.path): fragment.url or None for fragment in fragments}
    loop = asyncio.get_running_loop()
    with _budget.share() as memory:
        pieces = read_ahead(
            fragments,
            offset,
            end,
            sign=lambda fragment: urls[fragment.store, fragment.path],
            memory=memory,
            threads=max(1, min(4, memory // _BYTES_PER_THREAD)),
        )
        thread = ThreadPoolExecutor(1, "newsreel-read")
        try:
            while piece := await loop.run_in_executor(thread, next, pieces, None):
                yield Chunk(*piece)
        finally:
            # On the same thread, since a generator cannot be closed while it runs.
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                thread.submit(pieces.close)
            thread.shutdown(wait=False)

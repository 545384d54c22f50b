"""Keeps a server's memory level while it runs for months."""

import asyncio
import contextlib
import ctypes
import gc
import os
import time

_M_ARENA_MAX = -8
_ARENAS = 2
# More than one loop turn's requests hold, so that those die by their counts and are never scanned.
# Yet few enough that a scan of them, or of their survivors, is a short pause.
_YOUNG_OBJECTS = 10_000
_YOUNG_SCANS_PER_MIDDLE, _MIDDLE_SCANS_PER_FULL = 5, 100
_LEAST_SECONDS_BETWEEN_COLLECTIONS = 60.0
_SHARE_OF_TIME_COLLECTING = 0.0001


def limit_arenas() -> None:
    """glibc gives threads up to eight heaps a core, and each keeps the megabytes that it freed."""
    if "MALLOC_ARENA_MAX" not in os.environ:
        with contextlib.suppress(AttributeError):  # Another C library.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)


def collect_rarely(loop: asyncio.AbstractEventLoop) -> None:
    """Keep the garbage collector out of requests, and run it by the clock instead.

    By Python's counts alone, a full collection would then come only every few days.
    """

    def collect() -> None:
        began = time.thread_time()
        gc.collect()
        pause = (time.thread_time() - began) / _SHARE_OF_TIME_COLLECTING
        loop.call_later(max(pause, _LEAST_SECONDS_BETWEEN_COLLECTIONS), collect)

    # Modules live for good, so no collection need look at them again.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, _YOUNG_SCANS_PER_MIDDLE, _MIDDLE_SCANS_PER_FULL)
    loop.call_later(_LEAST_SECONDS_BETWEEN_COLLECTIONS, collect)

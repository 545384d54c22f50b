"""What a server does to the process that it has to itself: limits, memory, signals, a greeting."""

import asyncio
import contextlib
import ctypes
import gc
import json
import os
import resource
import signal
import sys
import time
from collections.abc import Coroutine
from typing import Any

import uvloop

from newsreel.client.folder import Started

_WANTED_OPEN_FILES = 1 << 16
_M_ARENA_MAX = -8
_ARENAS = 2
# More than one loop turn's requests hold, so that those die by their counts and are never scanned.
# Yet few enough that a scan of them, or of their survivors, is a short pause.
_YOUNG_OBJECTS = 10_000
_YOUNG_SCANS_PER_MIDDLE, _MIDDLE_SCANS_PER_FULL = 5, 100
_LEAST_SECONDS_BETWEEN_COLLECTIONS = 60.0
_SHARE_OF_TIME_COLLECTING = 0.0001


def run_server(serve: Coroutine[Any, Any, None], *, switch_seconds: float) -> None:
    """Another thread keeps the GIL from the loop for `switch_seconds`, instead of Python's 5 ms."""
    _allow_many_open_files()
    _limit_arenas()
    sys.setswitchinterval(switch_seconds)
    uvloop.run(serve)


def stop_on_signal(stop: asyncio.Event) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)


def greet(started: Started) -> None:
    """Tell whoever started this process how that went. It reads one line, and may be dead."""
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), json.dumps(started._asdict()).encode() + b"\n")


def _allow_many_open_files() -> None:
    # Spools and connections each take a descriptor, and shells often start with only 256 or 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _limit_arenas() -> None:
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

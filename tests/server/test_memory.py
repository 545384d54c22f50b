"""What would make a server's memory creep up. `make soak` watches the whole of it."""

import gc
import os
import subprocess
import sys
import weakref

import pytest

from newsreel.client.router import Router
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.errors import MovedError

BUSY_THREADS = """
import ctypes, threading
from newsreel.server.process import run_server

async def serve():
    together = threading.Barrier(6)
    threads = [threading.Thread(target=lambda: (bytes(9999), together.wait())) for _ in range(6)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    ctypes.CDLL(None).malloc_stats()

run_server(serve(), switch_seconds=0.005)
"""
OLD_CYCLES = """
import asyncio, gc, weakref
from newsreel.server import process

class Cycle:
    pass

async def main():
    process._LEAST_SECONDS_BETWEEN_COLLECTIONS, process._SHARE_OF_TIME_COLLECTING = 0.01, 0.5
    process.collect_rarely(asyncio.get_running_loop())
    for _ in range(2):
        cycle, freed = Cycle(), asyncio.Event()
        cycle.itself = cycle
        weakref.finalize(cycle, freed.set)
        gc.collect()
        del cycle
        await freed.wait()
        print("freed")

asyncio.run(main())
"""


def run(program, **variables):
    env = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"}
    command = [sys.executable, "-c", program]
    return subprocess.run(
        command, env=env | variables, capture_output=True, text=True, check=True, timeout=120
    )


@pytest.mark.parametrize(("variables", "heaps"), [({}, 2), ({"MALLOC_ARENA_MAX": "4"}, 4)])
def test_threads_share_two_heaps_unless_the_operator_says_otherwise(variables, heaps):
    assert run(BUSY_THREADS, **variables).stderr.count("Arena ") == heaps


def test_old_garbage_is_collected_though_nothing_new_is_made():
    assert run(OLD_CYCLES).stdout == "freed\n" * 2


async def test_a_redirected_request_is_freed_without_a_collection():
    class Request:
        pass

    class Links:
        async def get(self, url):
            self.url = url
            return self

        async def call(self, call, result_type):
            if self.url.endswith(":1"):
                raise MovedError("elsewhere", url="http://127.0.0.1:2")
            return "done"

    router, request = Router("127.0.0.1:1", 30, Credentials()), Request()
    router.links, alive = Links(), weakref.ref(request)
    gc.disable()
    try:
        assert await router.call(request, str) == "done"
        del request
        assert alive() is None
    finally:
        gc.enable()

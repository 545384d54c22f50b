"""Blocking calls on stores, made off the loop so that one store's trouble stays its own."""

import asyncio
import contextlib
import enum
import queue
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from newsreel.store.tenancy import Tenancy

T = TypeVar("T")


class Work(enum.Enum):
    """Each kind has threads of its own at each store: a long listing holds up no append."""

    OPEN = enum.auto()
    # A request or two.
    LOOK = enum.auto()
    # As many requests as the history is long.
    LIST = enum.auto()
    NOTE = enum.auto()
    UPLOAD = enum.auto()
    READ = enum.auto()
    INDEX = enum.auto()
    # Reads whole files that have no index.
    COUNT = enum.auto()
    UPKEEP = enum.auto()
    CHECK = enum.auto()


_THREADS_PER_KIND = 8
# Appends wait for openings, which come by the thousand when writers start.
_OPENING_THREADS = 32
_IDLE_THREAD_SECONDS = 10.0


class Threads:
    """Runs blocking calls, a bounded number at once.

    The threads are daemons, unlike an executor's, so a hung store cannot hold up an exit.
    """

    def __init__(self, most: int) -> None:
        self._slots = asyncio.Semaphore(most)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Threads that wait for a call and have not been promised one.
        self._idle = threading.Semaphore(0)

    async def run(self, function: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T] = loop.create_future()

        def deliver(setter: Callable[..., None], value: object) -> None:
            self._slots.release()
            if not outcome.done():
                setter(value)

        def call() -> None:
            answer: tuple[Callable[..., None], object]
            try:
                answer = (outcome.set_result, function())
            except Exception as error:
                answer = (outcome.set_exception, error)
            self._idle.release()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(deliver, *answer)

        await self._slots.acquire()
        self._calls.put(call)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, daemon=True).start()
        return await outcome

    def _work(self) -> None:
        while True:
            try:
                self._calls.get(timeout=_IDLE_THREAD_SECONDS)()
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return


class StoreCalls:
    """`tenancy` is the hold on the default store, without which that is not used."""

    def __init__(self, tenancy: Tenancy | None) -> None:
        self._tenancy = tenancy
        self._threads: dict[tuple[Work, frozenset[str]], Threads] = {}

    async def run(self, work: Work, stores: Iterable[str], function: Callable[[], T]) -> T:
        stores = tuple(stores)
        involved = frozenset(stores)
        tenancy = self._tenancy

        def call() -> T:
            # These write to their first store, whose cluster may have started at any time.
            if tenancy is not None and stores and work in (Work.NOTE, Work.UPLOAD):
                tenancy.require_vacant(stores[0])
            if tenancy is None or tenancy.store not in involved:
                return function()
            tenancy.guard()
            result = function()
            tenancy.require_mount()
            return result

        if (work, involved) not in self._threads:
            most = _OPENING_THREADS if work is Work.OPEN else _THREADS_PER_KIND
            self._threads[work, involved] = Threads(most)
        return await self._threads[work, involved].run(call)

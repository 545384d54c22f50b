"""Work on a broker's loop: turns that costly work shares, signals, and chores that are retried."""

import asyncio
import collections
import functools
import logging
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

from newsreel.model.environment import SYSTEM, Environment
from newsreel.model.errors import NewsreelError

T = TypeVar("T")

log = logging.getLogger(__name__)

TURN_SECONDS = 0.002
WAKES_PER_TURN = 64
# Up to here, handing bytes to a thread would cost the loop more than parsing them.
TINY_BYTES = 2 << 10
_FIRST_RETRY_SECONDS = 0.05


class Turns:
    """What one loop's present turn has left, and who waits for a later one."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._ends_at: float | None = None
        self._wakes_left = WAKES_PER_TURN
        self._waiting: collections.deque[Callable[[], object]] = collections.deque()
        # These were woken for a turn that others used up, so they go first in the next.
        self._passed_over: collections.deque[Callable[[], object]] = collections.deque()

    def is_over(self, grace_seconds: float = 0.0) -> bool:
        if self._ends_at is None:
            self._begin()
            return False
        return self._env.monotonic() >= self._ends_at + grace_seconds

    async def wait(self) -> None:
        """Return in a turn that has time left, which may be this one."""
        queue = self._waiting
        while self.is_over():
            woken = asyncio.get_running_loop().create_future()
            queue.append(functools.partial(_resolve, woken, True))
            await woken
            queue = self._passed_over

    def wake(self, callback: Callable[[], object]) -> None:
        """Call what makes a task run: now, unless this turn has woken too many."""
        if self._ends_at is None:
            self._begin()
        if self._wakes_left:
            self._wakes_left -= 1
            callback()
        else:
            self._waiting.append(callback)

    def _begin(self) -> None:
        self._ends_at = self._env.monotonic() + TURN_SECONDS
        asyncio.get_running_loop().call_soon(self._end)

    def _end(self) -> None:
        self._ends_at, self._wakes_left = None, WAKES_PER_TURN
        if self._passed_over or self._waiting:
            # The next begins just before the woken run, so no newcomer can use it up.
            self._ends_at = self._env.monotonic()
            asyncio.get_running_loop().call_soon(self._begin)
            while self._wakes_left and (queue := self._passed_over or self._waiting):
                self._wakes_left -= 1
                queue.popleft()()


_of_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Turns] = weakref.WeakKeyDictionary()


def turns() -> Turns:
    loop = asyncio.get_running_loop()
    return _of_loop.get(loop) or _of_loop.setdefault(loop, Turns(SYSTEM))


def time_turns_by(env: Environment) -> None:
    """Give the running loop's turns another clock, before anything waits for one."""
    _of_loop[asyncio.get_running_loop()] = Turns(env)


class Threads:
    """Runs parsing and encoding off the loop, so that they delay little else.

    A thread that computes holds the GIL, and the loop waits for it after every system call. So one
    thread at a time works, for one turn's length, and the loop has a turn before the next does.
    """

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._short_steps = asyncio.Lock()
        # A long record cannot be parsed in pieces. One at a time is in memory.
        self._long_step = asyncio.Lock()

    async def call(self, work: Callable[[], T]) -> T:
        async with self._short_steps:
            return await _on_thread(work)

    async def run(self, steps: Iterator[bool], *, is_tiny: bool = False) -> None:
        """Between its steps, `steps` yields whether the next may take long and much memory.

        Work that `is_tiny` costs the loop less than handing it to a thread would.
        """
        if is_tiny:
            await turns().wait()
            for _ in steps:
                await turns().wait()
            return
        is_long: bool | None = False
        while is_long is not None:
            async with self._long_step if is_long else self._short_steps:
                is_long = await _on_thread(functools.partial(self._work, steps))

    def _work(self, steps: Iterator[bool]) -> bool | None:
        """Whether the next step is a long one; None after the last."""
        until = self._env.monotonic() + TURN_SECONDS
        for is_long in steps:
            if is_long or self._env.monotonic() >= until:
                return is_long
        return None


async def _on_thread(work: Callable[[], T]) -> T:
    """If cancelled, it waits for the thread, since its caller then frees what the work uses."""
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise


class Signal:
    """Wakes whoever is waiting at the moment it fires."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[bool], None] = {}

    def fire(self) -> None:
        for waiter in self._waiters:
            _resolve(waiter, True)

    async def wait(self, seconds: float | None = None) -> bool:
        """False if the time ran out first."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        timer = None if seconds is None else loop.call_later(seconds, _resolve, waiter, False)
        self._waiters[waiter] = None
        try:
            return await waiter
        finally:
            del self._waiters[waiter]
            if timer is not None:
                timer.cancel()


def _resolve(waiter: asyncio.Future[bool], fired: bool) -> None:
    if not waiter.done():
        waiter.set_result(fired)


class Chore:
    """Runs `work` after each wake, one run at a time, and again with back-off while it fails."""

    def __init__(
        self,
        env: Environment,
        warn: Callable[[NewsreelError], None],
        work: Callable[[], Awaitable[None]],
        on_outcome: Callable[[], None],
        longest_pause_seconds: float,
    ) -> None:
        self.error: NewsreelError | None = None
        self.failed_at = 0.0
        self._env = env
        self._warn = warn
        self._work = work
        self._on_outcome = on_outcome
        self._longest_pause_seconds = longest_pause_seconds
        self._due = False
        self._woken = Signal()
        self._task: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        return self._task is None or self._task.done()

    def wake(self) -> None:
        self._due = True
        self._woken.fire()
        if self._task is None:
            self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        """For good: no later wake starts it again."""
        self.wake()
        assert self._task is not None
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while self._due or self.error is not None:
            self._due = False
            try:
                await self._work()
                self.error = None
            except Exception as error:
                self._failed(error)
            self._on_outcome()
            if self.error is not None:
                await asyncio.sleep(_FIRST_RETRY_SECONDS)
                if not self._due:
                    await self._woken.wait(pause)
                pause = min(2 * pause, self._longest_pause_seconds)
        self._task = None

    def _failed(self, error: Exception) -> None:
        failure = error if isinstance(error, NewsreelError) else unexpected(error)
        if str(failure) != str(self.error):
            self._warn(failure)
        self.error, self.failed_at = failure, self._env.monotonic()


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Lets others run meanwhile, so `items` must not be something that they change."""
    shared = turns()
    for item in items:
        if shared.is_over():
            await shared.wait()
        yield item


def unexpected(error: Exception) -> NewsreelError:
    log.error("Unexpected error", exc_info=error)
    return NewsreelError(f"the broker met an unexpected error ({error!r}). See its log.")

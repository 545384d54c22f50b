"""Virtual time, and an asyncio event loop for each simulated process."""

import asyncio
import collections
import contextlib
import dataclasses
import heapq
import itertools
import random
import traceback

from newsreel.model.environment import Environment

_MAX_TURNS = 100_000


class Killed(BaseException):
    """Unwinds the step in the middle of which its process died."""


class Handle:
    __slots__ = ("args", "callback", "process")

    def __init__(self, process, callback, args):
        self.process, self.callback, self.args = process, callback, args

    def cancel(self):
        self.callback = None


class _Environment(Environment):
    def token_hex(self, size):
        """Short, for traces that people read."""
        return super().token_hex(3)


class Scheduler:
    """The only source of order, time and chance in a run. It also keeps the trace."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.env = _Environment(lambda: self.now, lambda: self.now, self.random)
        self.ready = collections.deque()
        self.processes = []
        self.trace = []
        self.counts = collections.Counter()
        self.failure = None
        self._timers = []
        self._awaited = {}
        self._order = itertools.count()
        # Runs what belongs to no process that can die: the network, keyspace and script.
        self.outside = Process(self, "-")

    def skewed(self, seconds):
        return dataclasses.replace(self.env, time=lambda: self.now + seconds)

    def say(self, text):
        self.trace.append((self.now, text))

    def note(self, kind, detail=""):
        self.counts[kind] += 1
        self.say(f"{kind}: {detail}" if detail else kind)
        if kind in self._awaited:
            _resolve(self._awaited.pop(kind))

    async def wait_for(self, kind, seconds):
        """For the script: wait until this is noted, or the time is up."""
        future = self._awaited[kind] = self.outside.create_future()
        self.after(seconds, _resolve, future)
        await future

    def fail(self, check, detail):
        """End the run. Raising would not: the product catches and retries errors."""
        if self.failure is None:
            self.failure = (check, detail)
            self.say(f"VIOLATION {check}: {detail}")

    def chance(self, probability):
        return self.random.random() < probability

    def latency(self):
        """Whole milliseconds, so that events often fall in one turn of a loop."""
        draw = self.random.random()
        return int(draw * 3) / 1000 if draw < 0.97 else self.random.randrange(60) / 1000

    def schedule(self, when, handle):
        heapq.heappush(self._timers, (round(when, 6), next(self._order), handle))
        return handle

    def after(self, seconds, callback, *args):
        return self.outside.call_later(seconds, callback, *args)

    def run(self, script):
        outer = asyncio._get_running_loop()
        task = self.outside.spawn(script)
        try:
            for _ in range(_MAX_TURNS):
                if task.done() or self.failure is not None:
                    break
                self._turn()
            else:
                self.fail("no progress", "some task is spinning")
            if self.failure is None:
                task.result()
        finally:
            for process in self.processes:
                process.alive = False
            for process in self.processes:
                process.discard_tasks()
            asyncio._set_running_loop(outer)

    def _turn(self):
        ready, timers = self.ready, self._timers
        if not ready:
            self.now = max(self.now, timers[0][0])
        while timers and timers[0][0] <= self.now:
            ready.append(heapq.heappop(timers)[2])
        running = None
        for _ in range(len(ready)):
            handle = ready.popleft()
            process = handle.process
            if handle.callback is None or not process.alive:
                continue
            if process.held is not None:
                process.held.append(handle)
                continue
            if process is not running:
                running = process
                asyncio._set_running_loop(process)
            try:
                handle.callback(*handle.args)
            except Killed:
                continue
            except Exception as error:
                process.report(error)
            if process.after_step is not None and process.alive:
                process.after_step()


def _resolve(future):
    if not future.done():
        future.set_result(None)


class Process(asyncio.AbstractEventLoop):
    """As much of an event loop as brokers and clients use. It can be paused or killed."""

    def __init__(self, scheduler, name, network=None):
        self.name = name
        self.alive = True
        self.held = None
        self.after_step = None
        self.on_death = []
        # How many more writes or sends it makes before it dies; 0 for no limit.
        self.fuse = 0
        self.syncs_stuck_until = 0.0
        self._scheduler = scheduler
        self._network = network
        self._tasks = {}
        scheduler.processes.append(self)

    def kill(self):
        if self.alive:
            self.alive = False
            for callback in self.on_death:
                callback()

    def act(self, interrupted=None):
        """Call before any effect on the world. `interrupted` does half of it, on a crash."""
        if self.fuse and self.alive:
            self.fuse -= 1
            if not self.fuse:
                self._scheduler.note("fault: crash inside a step", self.name)
                if interrupted is not None:
                    interrupted()
                self.kill()
        if not self.alive:
            raise Killed

    def pause(self):
        if self.held is None:
            self.held = []

    def resume(self):
        held, self.held = self.held or [], None
        self._scheduler.ready.extendleft(reversed(held))

    def report(self, error):
        if self.alive:
            details = "".join(traceback.format_exception(error))
            self._scheduler.fail("unexpected error", f"in {self.name}\n{details}")

    def discard_tasks(self):
        asyncio._set_running_loop(self)
        for task in list(self._tasks):
            # Left to the garbage collector, their `finally` blocks would run in another seed.
            with contextlib.suppress(BaseException):
                while not task.done():
                    task.get_coro().throw(Killed)

    def time(self):
        return self._scheduler.now

    def call_soon(self, callback, *args, context=None):
        handle = Handle(self, callback, args)
        if self.alive:
            self._scheduler.ready.append(handle)
        return handle

    def call_later(self, delay, callback, *args, context=None):
        # Rounding must not wake a sleeper just short of its deadline, over and over.
        when = self._scheduler.now + (max(delay, 1e-6) if delay > 0 else 0)
        return self._scheduler.schedule(when, Handle(self, callback, args))

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self._scheduler.now, callback, *args)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, name=None, context=None):
        task = asyncio.Task(coroutine, loop=self)
        self._tasks[task] = None
        return task

    def spawn(self, coroutine):
        """Start a task that nobody awaits, so that its error fails the run."""

        def finished(task):
            if not task.cancelled() and task.exception() is not None:
                self.report(task.exception())

        task = self.create_task(coroutine)
        task.add_done_callback(finished)
        return task

    def run_in_executor(self, executor, function, *args):
        """The work happens at one instant, some time before its caller hears of it."""
        future = self.create_future()

        def deliver(setter, value):
            if not future.done():
                setter(value)

        def work():
            try:
                outcome = future.set_result, function(*args)
            except Exception as error:
                outcome = future.set_exception, error
            self.call_later(self._scheduler.latency(), deliver, *outcome)

        # Only syncs have an executor of their own.
        stuck = max(0, self.syncs_stuck_until - self._scheduler.now) if executor else 0
        self.call_later(stuck + self._scheduler.latency(), work)
        return future

    async def create_connection(self, protocol_factory, host, port):
        return await self._network.connect(self, protocol_factory, host)

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        """Only the garbage collector gets here, at no fixed point of a run."""

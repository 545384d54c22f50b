"""An application inside the test's own process, where a debugger and coverage can see it."""

import contextlib
import copy
import datetime
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from newsreel.blocking import Client, connect
from newsreel.client.blocking import inner
from newsreel.client.loop_thread import LoopThread
from newsreel.consumer.coordination.records import Role
from newsreel.consumer.event_time import Duration, event_micros, micros_of
from newsreel.consumer.queries import QueryError
from newsreel.consumer.runtime.clock import Clock
from newsreel.consumer.runtime.progress import Goal, ShardMovedError
from newsreel.consumer.state.timers.table import WALL
from newsreel.model.errors import InvalidInputError, JournalNotFoundError, NewsreelError
from newsreel.testing.consumer import ask
from newsreel.testing.waiting import eventually
from newsreel.wire.auth.credentials import Credentials

if TYPE_CHECKING:
    from newsreel.consumer.application import Application
    from newsreel.consumer.shard import Shard
    from newsreel.server.consumer import Consumer

T = TypeVar("T")


class ShardFailedError(NewsreelError):
    """A shard failed while a test waited for it."""


class Runner:
    """Runs an application for the length of a `with` block, on `broker` or on one of its own.

        with Runner(Totals) as totals:
            totals.publish("table=rides", [{"station": "oslo"}])
            assert totals.output("table=totals") == [{"station": "oslo", "rides": 1}]

    `output`, `query` and `read` first wait, up to `timeout` seconds, until all input so far is
    consumed. `client` is connected to the broker.
    """

    def __init__(
        self, application: type["Application"], broker: str | None = None, *, timeout: float = 60.0
    ) -> None:
        from newsreel.consumer.definition import define

        self.client: Client
        self._definition = define(application)
        self._broker = broker
        self._timeout = timeout
        self._clock = Clock()
        self._stack = contextlib.ExitStack()
        self._running = contextlib.AsyncExitStack()
        self._consumer: Consumer

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="newsreel-"))
            )
            data = None if self._broker else self._folder / "broker"
            self.client = stack.enter_context(connect(self._broker, data=data))
            self._thread = stack.enter_context(contextlib.closing(LoopThread()))
            self._thread.wait(self._start)
            stack.callback(self._thread.wait, self._running.aclose)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def url(self) -> str:
        """Where it answers queries."""
        return self._consumer.url

    def publish(self, selector: str, values: Iterable[Any], key: str | None = None) -> None:
        """Publish these records, by their field `key`. A table that does not exist is made."""
        from newsreel.consumer.runtime.directory import Directory

        inner(self.client).call(lambda aio: Directory(aio, {}).journals(selector))
        with self.client.publisher(selector, mapping=self._definition.cls.mapping) as publisher:
            for value in values:
                publisher.publish(value, None if key is None else _field(value, key))

    def catch_up(self) -> None:
        """Wait until all input so far is consumed. ShardFailedError says why one cannot be."""
        self._thread.wait(self._catch_up)

    def output(self, selector: str) -> list[Any]:
        """The committed values of these journals, one journal after another."""
        self.catch_up()
        if not self.client.journals(selector):
            return []
        messages = sorted(self.client.subscribe(selector, follow=False), key=lambda m: m.journal)
        return [message.value for message in messages]

    def query(self, path: str, body: Any = None, /, **parameters: Any) -> Any:
        """A query's JSON. QueryError has any other status. `after` replaces the usual wait."""
        if "after" not in parameters:
            self.catch_up()
        return ask(self.url, path, body, parameters, Credentials())

    def read(self, look: Callable[["Shard"], T]) -> dict[str, T]:
        """What `look(shard)` returns for each shard. It is called as a query is."""
        self.catch_up()

        def look_at(_: object, shard: "Shard") -> T:
            # What it returns may hold the timers, whose store only the shard's thread can read.
            seen: Any = copy.copy(shard)
            seen._timers = shard._timers.copy()
            return look(seen)

        async def read_all() -> dict[str, T]:
            local_shards = sorted(self._consumer.host.local_shards.items())
            return {id: await one.ask(look_at) for id, one in local_shards}

        return self._thread.wait(read_all)

    def advance(self, by: Duration) -> None:
        """Put the shards' clock forward, and wait until the timers on the way have rung in turn."""
        if (micros := micros_of(by)) < 0:
            raise InvalidInputError("a clock cannot go back. Advance it by a positive duration.")
        self.catch_up()
        self._clock.ahead += micros
        now = self._clock.now()
        self._thread.run(self._catch_up(lambda shard: shard._timers.due(WALL, now) is None))

    def advance_watermark(self, to: datetime.datetime | float | str) -> None:
        """Raise each shard's watermark to this time, and wait until its event timers have rung."""
        if self._definition.event_time is None:
            raise InvalidInputError(f"{self._definition.name} has no event_time, so no watermark.")
        goal = event_micros(to)

        def has_reached(shard: "Shard") -> bool:
            watermark = shard._event_clock()
            return (
                watermark.goal is None
                and watermark.reached is not None
                and watermark.reached >= goal
            )

        self.catch_up()
        self._clock.watermarks = dict.fromkeys(self._consumer.host.specs, goal)
        try:
            self._thread.run(self._catch_up(has_reached))
        finally:
            self._clock.watermarks = {}

    def restart(self) -> None:
        """Stop, and start again on an empty disk."""
        self._thread.wait(self._running.aclose)
        self._thread.wait(self._start)

    async def _start(self) -> None:
        from newsreel.server.consumer import ConsumerConfig, open_consumer

        # A test that sits at a breakpoint should keep its shards.
        config = ConsumerConfig(
            broker=self.client.url, folder=self._folder, listen="127.0.0.1:0", lease_seconds=3600
        )
        opening = open_consumer(self._definition, config, clock=self._clock)
        self._consumer = await self._running.enter_async_context(opening)

    async def _catch_up(self, until: Callable[["Shard"], bool] | None = None) -> None:
        host = self._consumer.host
        await host.defaults.complete()
        await host.mirror.catch_up()
        if not host.specs:
            raise ShardFailedError(
                f"{host.name} has no shard, as no journal matches its sources, "
                f"{self._definition.cls.sources!r}. Publish there first, or correct them."
            )
        ids = [id for id, row in host.specs.items() if not row.value.disable]
        for id in ids:
            for name in host.specs[id].value.journals:
                try:
                    await host.client.journal(name)
                except JournalNotFoundError as error:
                    raise ShardFailedError(f"the shard {id!r} lacks a source: {error}") from None
        since = {id: host.back_offs[id].count for id in ids}
        goals: dict[str, Goal] = {}

        async def is_done(id: str) -> bool:
            count, failure = host.back_offs[id].count, host.back_offs[id].failure
            # An old failure may have been mended since, so only one more try can tell.
            if failure is not None and count > since[id]:
                raise ShardFailedError(f"the shard {id!r} failed: {failure}")
            local = host.local_shards.get(id)
            if local is None or local.role is not Role.PRIMARY:
                return False
            if id not in goals:
                try:
                    goals[id] = await local.admit([None])
                except (ShardMovedError, QueryError):
                    return False
            if until is None or not local.committed.has_reached(goals[id]):
                return local.committed.has_reached(goals[id])
            try:
                return await local.ask(lambda _, shard: until(shard))
            except ShardMovedError:
                return False

        async def all_are_done() -> Any:
            return all([await is_done(id) for id in ids])

        for id in ids:
            host.retry(id)
        await eventually(all_are_done, self._timeout, f"{host.name} to consume its input")


def _field(value: Any, name: str) -> Any:
    return value[name] if isinstance(value, dict) else getattr(value, name)

"""The handle that an application's methods get."""

import datetime
import types
from collections.abc import Mapping
from typing import Any

from newsreel.consumer.event_time import clamped, event_micros
from newsreel.consumer.runtime.clock import Clock
from newsreel.consumer.runtime.outputs import Outputs
from newsreel.consumer.runtime.timers import MAX_NAME, Timers, is_name
from newsreel.consumer.runtime.watermark import Watermark
from newsreel.consumer.spec import ShardSpec
from newsreel.consumer.state.timers.table import EVENT, WALL, Timer
from newsreel.formats.headers import HeadersLike
from newsreel.formats.json.values import dumps
from newsreel.messages.subscribe.blocks import Message
from newsreel.model.errors import InvalidInputError, NewsreelError
from newsreel.model.spec import _seconds
from newsreel.model.units import as_datetime, unix_seconds
from newsreel.tables.dead_letters import dead_letter


class Shard:
    """One shard of an application. Use it only inside the method that it was passed to.

    Made by newsreel. `id` and `spec` are its own; `journal` is the source of the current batch.
    """

    def __init__(
        self,
        spec: ShardSpec,
        db: Any,
        outputs: Outputs,
        timers: Timers,
        clock: Clock,
        watermark: Watermark | None,
        dead_letters: str,
    ) -> None:
        self.id = spec.id
        self.spec = spec
        self._db = db
        self.journal = ""
        self._outputs = outputs
        self._timers = timers
        self._clock = clock
        self._watermark = watermark
        self._ringing: Timer | None = None
        self._dead_letters = dead_letters
        self._set_aside = 0
        self._read_only = False
        # This spares a call for every record.
        self.publish = outputs.publish  # type: ignore[method-assign]

    @property
    def db(self) -> Any:
        """The state store's own handle."""
        return self._db

    @db.setter
    def db(self, db: Any) -> None:
        # `shard.db |= changes` assigns the same object.
        if db is not self._db:
            raise InvalidInputError(
                "shard.db cannot be replaced, since the new one would not be stored. Change it "
                "in place, as with shard.db.clear()."
            )

    def publish(
        self, selector: str, value: Any, key: Any = None, headers: HeadersLike | None = None
    ) -> None:
        """Publish a record with this transaction. Those with equal keys go to one journal.

        If `selector` is `table=NAME` and there is no such table, it is made.
        """
        self._outputs.publish(selector, value, key, headers)

    def publish_batch(self, selector: str, batch: Any, key: str | None = None) -> None:
        """Publish the rows of an Arrow batch or table. `key` names the column of their keys."""
        self._outputs.publish_batch(selector, batch, key)

    def set_aside(self, message: Message, reason: str) -> None:
        """Publish a message to the application's `dead_letters`."""
        self._dead_letter(message.journal, message.offset, reason, message.value)

    @property
    def timers(self) -> Mapping[str, float]:
        """The timers of both kinds that are set, each with its time in unix seconds."""
        return types.MappingProxyType(self._timers)

    @property
    def now(self) -> datetime.datetime:
        """The clock that `set_timer` goes by, which a test can advance."""
        return as_datetime(self._now())

    @property
    def watermark(self) -> datetime.datetime | None:
        """How far event time has come, or None before it has begun. Earlier messages are late."""
        reached = self._event_clock().reached
        return None if reached is None else as_datetime(clamped(reached / 1e6))

    @property
    def due(self) -> datetime.datetime | None:
        """In `on_timer`, the time that the timer was set for."""
        return self._ringing and as_datetime(self._ringing[1])

    def set_timer(
        self, name: str, when: float | str | datetime.timedelta | datetime.datetime
    ) -> None:
        """Have `on_timer` called once: at a datetime, or after seconds or a duration such as "5m".

        It replaces a timer of the same name. Timers commit with the transaction, and move with
        the shard.
        """
        if isinstance(when, datetime.datetime):
            seconds = unix_seconds("a timer's time", when)
        else:
            seconds = self._now() / 1e6 + _seconds(when)
        self._set(name, WALL, clamped(seconds))

    def set_event_timer(self, name: str, at: datetime.datetime | float | str) -> None:
        """As `set_timer`, for when the watermark reaches a datetime, unix seconds or ISO text."""
        self._event_clock()
        self._set(name, EVENT, event_micros(at))

    def cancel_timer(self, name: str) -> None:
        """Remove a timer of either kind, if it is set."""
        self._check_writable()
        if is_name(name):
            self._timers.cancel(name)

    def _set(self, name: str, clock: int, at: int) -> None:
        self._check_writable()
        if not is_name(name):
            raise InvalidInputError(f"a timer's name is text of up to {MAX_NAME} characters.")
        self._timers.set(name, clock, at)

    def _now(self) -> int:
        # A clock that a test has advanced stops at each timer, so one that repeats rings each time.
        if self._clock.ahead and self._ringing and self._ringing[0] == WALL:
            return self._ringing[1]
        return self._clock.now()

    def _event_clock(self) -> Watermark:
        if self._watermark is None:
            raise InvalidInputError(
                "for event time, give the class `event_time = newsreel.consumer.EventTime()`."
            )
        return self._watermark

    def _dead_letter(self, journal: str, offset: int, reason: str, record: Any) -> None:
        if not self._dead_letters:
            raise InvalidInputError(
                'to set messages aside, give the class `dead_letters = "table=…"`.'
            )
        specs = self._outputs.specs(self._dead_letters)
        if journal in (spec.name for spec in specs):
            raise InvalidInputError(
                f"a bad message of {journal!r} would be set aside there again, for ever. Choose "
                f"`sources` that do not match `dead_letters`. It was bad for: {str(reason)[:200]}"
            )
        row = dead_letter(
            str(reason), _as_bytes(record), journal=journal, offset=offset, shard=self.id
        )
        # A table that its owner made need not have this column, since `record` spells the same.
        if any(spec.schema and "record_bytes" not in spec.schema for spec in specs):
            row.pop("record_bytes", None)
        self._outputs.publish(self._dead_letters, row, self.id, keep_key=False)
        self._set_aside += 1

    def _check_writable(self) -> None:
        if self._read_only:
            raise InvalidInputError("a query cannot change timers.")


def _as_bytes(record: Any) -> bytes:
    if isinstance(record, bytes):
        return record
    try:
        return dumps(record)
    except NewsreelError:
        return repr(record).encode(errors="backslashreplace")

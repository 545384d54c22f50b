"""The handle that an application's methods get."""

import datetime
import time
import types
from collections.abc import Mapping
from typing import Any

from newsreel.consumer.runtime.outputs import Outputs
from newsreel.consumer.spec import ShardSpec
from newsreel.formats.headers import HeadersLike
from newsreel.formats.json.values import dumps
from newsreel.messages.subscribe.blocks import Message
from newsreel.model.errors import InvalidInputError, LimitExceededError, NewsreelError
from newsreel.model.spec import _seconds
from newsreel.tables.dead_letters import dead_letter

MAX_TIMERS = 1000
_MAX_TIMER_NAME = 256


class Shard:
    """One shard of an application. Use it only inside the method that it was passed to.

    Made by newsreel. `id` and `spec` are its own; `journal` is the source of the current batch.
    """

    def __init__(
        self,
        spec: ShardSpec,
        db: Any,
        outputs: Outputs,
        timers: dict[str, float],
        dead_letters: str,
    ) -> None:
        self.id = spec.id
        self.spec = spec
        self._db = db
        self.journal = ""
        self._outputs = outputs
        self._timers = dict(timers)
        self._next_timer = min(timers.values(), default=None)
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
        """The timers that are set, each with its time in unix seconds."""
        return types.MappingProxyType(self._timers)

    def set_timer(
        self, name: str, when: float | str | datetime.timedelta | datetime.datetime
    ) -> None:
        """Have `on_timer` called once: at a datetime, or after seconds or a duration such as "5m".

        It replaces a timer of the same name. Timers commit with the transaction, and move with
        the shard.
        """
        self._check_writable()
        if not isinstance(name, str) or len(name) > _MAX_TIMER_NAME:
            raise InvalidInputError(
                f"a timer's name is text of up to {_MAX_TIMER_NAME} characters."
            )
        if name not in self._timers and len(self._timers) >= MAX_TIMERS:
            raise LimitExceededError(
                f"a shard has at most {MAX_TIMERS} timers. Keep deadlines in its state, and set "
                "one timer for the earliest."
            )
        at = (
            when.timestamp()
            if isinstance(when, datetime.datetime)
            else time.time() + _seconds(when)
        )
        self._timers[name] = at
        self._next_timer = at if self._next_timer is None else min(at, self._next_timer)

    def cancel_timer(self, name: str) -> None:
        """Remove a timer, if it is set."""
        self._check_writable()
        self._timers.pop(name, None)

    def _due_timers(self, now: float) -> list[tuple[float, str]]:
        """`_next_timer` may be early, since moving or cancelling a timer leaves it alone."""
        self._next_timer = min((at for at in self._timers.values() if at > now), default=None)
        return sorted((at, name) for name, at in self._timers.items() if at <= now)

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

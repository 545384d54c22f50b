"""Hands an application its messages and event timers in turn, however the input came in batches."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from newsreel.consumer.event_time import EventTime, event_micros, micros_of
from newsreel.consumer.runtime.inputs import Inputs
from newsreel.consumer.runtime.transactions import HandlerError, Transactions, calling
from newsreel.consumer.runtime.watermark import Watermark
from newsreel.consumer.state.timers.table import EVENT
from newsreel.model.units import format_time

_LOOK_SECONDS = 1.0


class Pacer:
    """It belongs to the shard's thread. The shard may commit between any two of its calls."""

    def __init__(
        self,
        settings: EventTime,
        watermark: Watermark,
        transactions: Transactions,
        inputs: Inputs,
        hand_over: Callable[[Any], None],
    ) -> None:
        self._settings = settings
        self._watermark = watermark
        self._transactions = transactions
        self._inputs = inputs
        self._hand_over = hand_over
        self._batch: Any = None
        self._times: list[int | None] = []
        self._place = 0
        self._next_look = 0.0

    def take(self, batch: Any) -> None:
        """A batch of records that have one time.

        A message that is to be set aside moves the watermark too, since the timers that it rang
        may have committed before `consume` first raised.
        """
        inputs = self._inputs
        self._transactions.begin()
        try:
            with calling("consume"):
                self._times = _event_times(self._settings, batch, inputs.time)
        except HandlerError:
            if inputs.rejection is None:
                raise
            self._times = [None]
        self._batch, self._place = batch, 0
        self._watermark.arrive(inputs.journal, inputs.time, *inputs.sources_read())
        self.step()

    def step(self) -> bool:
        """Go on with the timers that are due and the batch. False if there was nothing to do."""
        watermark, transactions, inputs = self._watermark, self._transactions, self._inputs
        if watermark.goal is None and self._batch is None:
            return False
        while True:
            if watermark.goal is not None and not transactions.ring(EVENT, watermark.goal):
                if self._batch is None or inputs.pause_at(self._place):
                    return True
                continue
            if watermark.goal is not None:
                watermark.reached, watermark.goal = watermark.goal, None
            if self._batch is None:
                return True
            first, self._place = self._place, watermark.admit(self._times, self._place)
            if self._place > first:
                self._hand_over(self._batch[first : self._place])
            if self._place == len(self._times):
                self._batch = None
                inputs.pause_at(None)
                return True

    def rest(self) -> float | None:
        """There is no input, so sources may be idle. Returns the seconds until it looks again."""
        if self._settings.idle is None or self._transactions.timers.earliest(EVENT) is None:
            return None
        if (now := self._inputs.consumed_through()) is not None:
            self._watermark.pass_time(now)
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            self._inputs.look_at_heads()
        return 0.0 if self._watermark.goal is not None else self._next_look - time.monotonic()


def _event_times(settings: EventTime, batch: Any, own: int) -> list[int | None]:
    of = settings.of
    if of is None:
        return [own] * len(batch)
    if isinstance(batch, list):
        given = map(of, batch) if callable(of) else (_field(one.value, of) for one in batch)
        times = [None if one is None else event_micros(one) for one in given]
    else:
        times = _column_times(of(batch) if callable(of) else batch.column(of))
        if len(times) != len(batch):
            raise RuntimeError(f"event_time gave {len(times)} times for {len(batch)} rows.")
    newest = max(filter(None, times), default=0)
    if settings.max_ahead is not None and newest > own + micros_of(settings.max_ahead):
        raise ValueError(
            f"its event time, {format_time(newest / 1e6)}, is too far ahead of when it was "
            "written. If such times are right, raise EventTime's max_ahead."
        )
    return times


def _column_times(column: Any) -> list[int | None]:
    import pyarrow as pa

    if not pa.types.is_timestamp(column.type):
        return [None if one is None else event_micros(one) for one in column.to_pylist()]
    times: list[int | None] = (
        column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_pylist()
    )
    return times


def _field(value: Any, name: str) -> Any:
    return value[name] if isinstance(value, Mapping) else getattr(value, name)

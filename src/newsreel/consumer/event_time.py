"""How an application tells the time by its messages."""

import dataclasses
import datetime
from collections.abc import Callable
from typing import Any

from newsreel.model.errors import InvalidInputError
from newsreel.model.spec import _seconds
from newsreel.model.units import is_number, unix_seconds

Duration = float | str | datetime.timedelta

# The years 1 to 9999, which a datetime can show.
_FIRST_SECOND, _LAST_SECOND = -62_135_596_800, 253_402_300_799


@dataclasses.dataclass(frozen=True)
class EventTime:
    """As an application's `event_time`, it gives each shard a watermark, which rings event timers.

    `of` is the field that has a message's time, or a function of the message; by default it is
    the record's own time. The watermark stays `lateness` behind the newest time, and moves in
    whole `step`s. A source with no record for `idle` no longer holds it back. A message whose time
    is over `max_ahead` after its record's is bad, since all others would be late from then on.
    """

    of: str | Callable[[Any], Any] | None = None
    _: dataclasses.KW_ONLY
    lateness: Duration = 0
    idle: Duration | None = None
    step: Duration = 0
    max_ahead: Duration | None = "24h"

    def __post_init__(self) -> None:
        if not (self.of is None or isinstance(self.of, str) or callable(self.of)):
            raise InvalidInputError(
                f"EventTime takes a field's name or a function of the message, not {self.of!r}."
            )
        for name in ("lateness", "idle", "step", "max_ahead"):
            if (given := getattr(self, name)) is not None or name in ("lateness", "step"):
                try:
                    _seconds(given, 0.001 if name == "idle" else 0)
                except InvalidInputError as error:
                    raise InvalidInputError(f"EventTime's {name}: {error}") from None


def micros_of(duration: Duration) -> int:
    return clamped(_seconds(duration))


def clamped(seconds: float) -> int:
    """In microseconds."""
    return round(min(max(_FIRST_SECOND, seconds), _LAST_SECOND) * 1e6)


def event_micros(time: Any) -> int:
    """Of a datetime, unix seconds or ISO 8601 text. It raises what blames a message."""
    if isinstance(time, str):
        time = datetime.datetime.fromisoformat(time)
        time = time.replace(tzinfo=time.tzinfo or datetime.UTC)
    if isinstance(time, datetime.datetime):
        try:
            return clamped(unix_seconds("an event time", time))
        except InvalidInputError as error:
            raise ValueError(str(error)) from None
    if not is_number(time) or not _FIRST_SECOND <= time <= _LAST_SECOND:
        raise ValueError(
            f"{time!r:.80} is no event time. Give a datetime, unix seconds (not milliseconds) or "
            "ISO 8601 text."
        )
    return clamped(float(time))

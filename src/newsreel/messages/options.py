"""The options of publishers and subscriptions, which both clients' methods describe."""

import contextlib
import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any, TypeAlias

from newsreel.client.watcher import REFRESH_SECONDS
from newsreel.formats.bad_records import BadRecords, skips
from newsreel.formats.errors import OnBad
from newsreel.formats.keys.mapping import check_mapping
from newsreel.messages.position import Position
from newsreel.model.errors import InvalidInputError
from newsreel.model.fragment import LAST_OFFSET
from newsreel.model.units import parse_time, unix_seconds

BUFFER_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Last:
    """A start at the newest `count` records of all the journals together."""

    count: int

    def __post_init__(self) -> None:
        if not _is_count(self.count):
            raise InvalidInputError(f"Last takes a whole number from 0 up, not {self.count!r:.80}.")


@dataclasses.dataclass(frozen=True)
class Numbers:
    """A start at the record of this number in each journal. Others start at their beginning.

    If there is only one journal, its number will do.
    """

    numbers: Mapping[str, int] | int

    def __post_init__(self) -> None:
        given = self.numbers
        if not all(map(_is_count, given.values() if isinstance(given, Mapping) else [given])):
            raise InvalidInputError(
                "Numbers takes a mapping from journals to whole numbers from 0 up, or one such "
                f"number, not {given!r:.80}."
            )


Start: TypeAlias = str | datetime.datetime | Mapping[str, int] | Position | Last | Numbers


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options:
    buffer_bytes: int = BUFFER_BYTES
    refresh_seconds: float = REFRESH_SECONDS

    def __post_init__(self) -> None:
        if not self.buffer_bytes >= 0:
            raise InvalidInputError(f"buffer_bytes is {self.buffer_bytes}. Give 0 or more.")
        if not self.refresh_seconds > 0:
            raise InvalidInputError(f"refresh_seconds is {self.refresh_seconds}. Give more than 0.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PublishOptions(_Options):
    mapping: str = "modulo"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_mapping(self.mapping)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SubscribeOptions(_Options):
    follow: bool = True
    start: Start = "beginning"
    type: Any = None
    exact: bool = False
    bad_records: BadRecords | None = None
    on_bad: OnBad = None
    skip_gaps: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        skips(self.bad_records, on_bad=self.on_bad)
        check_start(self.start)


def check_start(start: object) -> None:
    if isinstance(start, datetime.datetime):
        unix_seconds("start", start)
    elif not _is_start(start):
        raise InvalidInputError(
            f"cannot start at {start!r:.80}. Pass 'beginning', 'head', a datetime, a time such as "
            "'2024-01-31' or '36h', Last(100), Numbers({journal: number}), a mapping from "
            "journals to offsets, or a Position."
        )


def _is_start(start: object) -> bool:
    if isinstance(start, Mapping):
        return all(map(_is_count, start.values()))
    if isinstance(start, str):
        with contextlib.suppress(InvalidInputError):
            parse_time(start)
            return True
    return isinstance(start, Position | Last | Numbers) or start in ("beginning", "head")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 <= value <= LAST_OFFSET

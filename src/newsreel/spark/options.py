"""The options of the source and the sink, checked. A misspelt one is an error, not ignored."""

import ast
import contextlib
import dataclasses
import datetime
import re
from collections.abc import Collection, Mapping
from typing import Self

import msgspec
from pyspark.sql.types import StructField

from newsreel.messages.options import Last, Numbers, Start
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.labels import TABLE
from newsreel.model.units import as_datetime, parse_size, unix_micros
from newsreel.spark.schemas import (
    BAD_RECORD_FIELDS,
    GATE_TIME_COLUMN,
    GATE_TIME_FIELD,
    NUMBER_COLUMN,
    OFFSET_FIELDS,
    PARTITION_COLUMN,
    RECORD_FIELDS,
    TIME_COLUMN,
)
from newsreel.spark.workers.connections import brokers_at, for_tasks
from newsreel.tables.names import check_table_name
from newsreel.wire.auth.tokens import Capability

BEGINNING = "beginning"
HEAD = "head"

_SHARED = ("broker", "table", "selector")
_SOURCE = (
    *_SHARED,
    *("start", "until", "maxBytesPerTrigger", "taskBytes", "skipGaps"),
    *("withOffsets", "recordColumns", "badRecords", "pathColumns", "reusedNames"),
)
_SINK = (*_SHARED, "key", "mapping", "partitions", "framing")
# Spark hands these on with ours. `path` is the argument of load(), save() and start().
_SPARKS_OWN = ("path", "checkpointLocation", "queryName")
# Spark makes text of every option, so this also takes `Last` and `Numbers` as they print.
_COUNTED = re.compile(
    r"(?P<kind>last|numbers?)[ (]+(count=|numbers=)?(?P<value>.+?)\)?", re.I | re.S
)
_PRINTED_WITHOUT_ZONE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d{6})?")
_LAST_TIME = unix_micros("a time", "9999-01-01")


@dataclasses.dataclass(frozen=True)
class SourceOptions:
    """`until` is in microseconds."""

    broker: str
    selector: str
    start: Start = BEGINNING
    until: int | None = None
    max_bytes_per_trigger: int | None = None
    task_bytes: int | None = None
    skip_gaps: bool = False
    with_offsets: bool = False
    bad_records: str = "stop"
    path_columns: bool = False
    reused_names: str = "stop"
    record_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "broker", for_tasks(self.broker, Capability.READ, self.selector))

    @classmethod
    def parse(cls, options: Mapping[str, object], broker: str) -> Self:
        given = _Given(options, _SOURCE)
        return cls(
            broker=brokers_at(broker, unless=given.text("broker")),
            selector=given.target()[1],
            start=parse_start(given.text("start") or BEGINNING),
            until=given.time("until"),
            record_columns=parse_record_columns(given.text("recordColumns") or "false"),
            max_bytes_per_trigger=given.size("maxBytesPerTrigger"),
            task_bytes=given.size("taskBytes"),
            skip_gaps=given.flag("skipGaps"),
            with_offsets=given.flag("withOffsets"),
            bad_records=given.choice("badRecords", ("stop", "skip", "keep")),
            path_columns=given.flag("pathColumns"),
            reused_names=given.choice("reusedNames", ("stop", "read")),
        )

    @property
    def added_fields(self) -> tuple[StructField, ...]:
        """The columns that say where a row came from, and what is wrong with it."""
        fields = OFFSET_FIELDS if self.with_offsets else ()
        found = BAD_RECORD_FIELDS if self.bad_records == "keep" else fields
        return (*found, GATE_TIME_FIELD) if GATE_TIME_COLUMN in self.record_columns else found


@dataclasses.dataclass(frozen=True)
class SinkOptions:
    """With a `table`, the sink makes or extends it. A selector's journals must exist."""

    broker: str
    selector: str
    table: str | None = None
    key: str | None = None
    mapping: str = "modulo"
    partitions: int | None = None
    framing: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "broker", for_tasks(self.broker, Capability.APPEND, self.selector))

    @classmethod
    def parse(cls, options: Mapping[str, object], broker: str) -> Self:
        given = _Given(options, _SINK)
        table, selector = given.target()
        partitions, framing = given.count("partitions"), given.text("framing")
        if table is None and (partitions or framing):
            raise InvalidInputError(
                "the options partitions and framing describe a table to make. "
                "Name it with the option table, instead of a selector."
            )
        return cls(
            broker=brokers_at(broker, unless=given.text("broker")),
            selector=selector,
            table=table,
            key=given.text("key"),
            mapping=given.choice("mapping", ("modulo", "rendezvous")),
            partitions=partitions,
            framing=framing,
        )


class _Given:
    """Spark gives each value as text. Those of a Python call are spelled the same way first."""

    def __init__(self, options: Mapping[str, object], known: Collection[str]) -> None:
        self._values = {
            name.lower(): _spelled(name, value)
            for name, value in options.items()
            if value is not None
        }
        for name in self._values.keys() - {name.lower() for name in (*known, *_SPARKS_OWN)}:
            hint = suggestion(name, known) or f" Use one of {', '.join(known)}."
            raise InvalidInputError(f"newsreel has no option {name!r} here.{hint}")

    def text(self, name: str) -> str | None:
        return self._values.get(name.lower())

    def target(self) -> tuple[str | None, str]:
        """The table, if one is named, and the selector of the journals."""
        table, selector = self.text("table") or self.text("path"), self.text("selector")
        if selector and not table:
            return None, selector
        if not table or selector:
            raise InvalidInputError(
                "name the journals with one option: table (as in rides) or selector "
                "(as in table=rides)."
            )
        check_table_name(table)
        return table, f"{TABLE}={table}"

    def choice(self, name: str, choices: tuple[str, ...]) -> str:
        value = (self.text(name) or choices[0]).lower()
        if value not in choices:
            raise InvalidInputError(f"the option {name} is {' or '.join(choices)}, not {value!r}.")
        return value

    def flag(self, name: str) -> bool:
        return self.choice(name, ("false", "true")) == "true"

    def size(self, name: str) -> int | None:
        text = self.text(name)
        if text is not None and parse_size(text) < 1:
            raise InvalidInputError(f"the option {name} is {text!r}. Give at least one byte.")
        return None if text is None else parse_size(text)

    def time(self, name: str) -> int | None:
        text = self.text(name)
        return None if text is None else unix_micros(f"the option {name}", text)

    def count(self, name: str) -> int | None:
        text = self.text(name)
        if text is not None and not text.isdecimal():
            raise InvalidInputError(f"the option {name} is a whole number, not {text!r}.")
        return None if text is None else int(text)


def check_zones(options: Mapping[str, str]) -> None:
    """Spark gives a datetime as it prints, and one with no zone must not pass for UTC."""
    for name, text in options.items():
        if name.lower() in ("start", "until") and _PRINTED_WITHOUT_ZONE.fullmatch(text):
            raise InvalidInputError(
                f"the option {name} is {text}, which could be local time or UTC. Give a datetime "
                f"with a zone, as .astimezone() makes one, or the text {with_zone(text)} for UTC."
            )


def with_zone(text: str) -> str:
    """Text that a user wrote, so that `check_zones` does not take it for a datetime."""
    return f"{text.replace(' ', 'T')}Z" if _PRINTED_WITHOUT_ZONE.fullmatch(text) else text


def _spelled(name: str, value: object) -> str:
    if isinstance(value, datetime.datetime):
        return as_datetime(unix_micros(f"the option {name}", value)).isoformat()
    if isinstance(value, Numbers) and isinstance(value.numbers, Mapping):
        return f"numbers {_spelled(name, value.numbers)}"
    if isinstance(value, Mapping):
        return msgspec.json.encode(dict(value)).decode()
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def parse_start(text: str, what: str = "the option start") -> Start:
    if text.lower() in (BEGINNING, HEAD):
        return text.lower()
    with contextlib.suppress(InvalidInputError):
        return as_datetime(min(unix_micros(what, text), _LAST_TIME))
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if counted := _COUNTED.fullmatch(text.strip()):
            kind = Last if counted["kind"].lower() == "last" else Numbers
            return kind(ast.literal_eval(counted["value"]))
    with contextlib.suppress(msgspec.DecodeError):
        offsets = msgspec.json.decode(text, type=dict[str, int])
        if min(offsets.values(), default=0) >= 0:
            return offsets
    raise InvalidInputError(
        f"{what} is beginning, head, a time such as 2024-01-31T12:00:00Z, an age such as 36h, "
        'last 100, number 7, numbers {"rides/part=000": 7}, or offsets such as '
        f'{{"rides/part=000": 4096}}, not {text[:80]!r}.'
    )


def parse_record_columns(text: str, what: str = "the option recordColumns") -> tuple[str, ...]:
    if text.lower() in ("true", "false"):
        return (PARTITION_COLUMN, NUMBER_COLUMN, TIME_COLUMN) if text.lower() == "true" else ()
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    for name in set(names) - {*RECORD_FIELDS, GATE_TIME_COLUMN}:
        raise InvalidInputError(
            f"{what} is true, or some of {', '.join(RECORD_FIELDS)} with commas "
            f"between them, not {name[:80]!r}."
        )
    return names

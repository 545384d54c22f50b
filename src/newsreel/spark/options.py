"""The options of the source and the sink, checked. A misspelt one is an error, not ignored."""

import contextlib
import dataclasses
import datetime
from collections.abc import Collection, Mapping
from typing import Self

import msgspec
from pyspark.sql.types import StructField

from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.labels import TABLE
from newsreel.model.units import as_datetime, parse_size, parse_time, unix_micros
from newsreel.spark.schemas import BAD_RECORD_FIELDS, OFFSET_FIELDS
from newsreel.spark.workers.connections import brokers_at, for_tasks
from newsreel.tables.names import check_table_name
from newsreel.wire.auth.tokens import Capability

BEGINNING = "beginning"
HEAD = "head"

_SHARED = ("broker", "table", "selector")
_SOURCE = (
    *_SHARED,
    *("start", "maxBytesPerTrigger", "taskBytes", "skipGaps"),
    *("withOffsets", "badRecords", "pathColumns", "reusedNames"),
)
_SINK = (*_SHARED, "key", "mapping", "partitions", "framing")
# Spark hands these on with ours. `path` is the argument of load(), save() and start().
_SPARKS_OWN = ("path", "checkpointLocation", "queryName")


@dataclasses.dataclass(frozen=True)
class SourceOptions:
    broker: str
    selector: str
    start: str | float | dict[str, int] = BEGINNING
    max_bytes_per_trigger: int | None = None
    task_bytes: int | None = None
    skip_gaps: bool = False
    with_offsets: bool = False
    bad_records: str = "stop"
    path_columns: bool = False
    reused_names: str = "stop"

    def __post_init__(self) -> None:
        object.__setattr__(self, "broker", for_tasks(self.broker, Capability.READ, self.selector))

    @classmethod
    def parse(cls, options: Mapping[str, object], broker: str) -> Self:
        given = _Given(options, _SOURCE)
        return cls(
            broker=brokers_at(broker, unless=given.text("broker")),
            selector=given.target()[1],
            start=_start(given.text("start") or BEGINNING),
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
        if self.bad_records == "keep":
            return BAD_RECORD_FIELDS
        return OFFSET_FIELDS if self.with_offsets else ()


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

    def count(self, name: str) -> int | None:
        text = self.text(name)
        if text is not None and not text.isdecimal():
            raise InvalidInputError(f"the option {name} is a whole number, not {text!r}.")
        return None if text is None else int(text)


def _spelled(name: str, value: object) -> str:
    if isinstance(value, datetime.datetime):
        return as_datetime(unix_micros(f"the option {name}", value)).isoformat()
    if isinstance(value, Mapping):
        return msgspec.json.encode(dict(value)).decode()
    return str(value)


def _start(text: str) -> str | float | dict[str, int]:
    if text.lower() in (BEGINNING, HEAD):
        return text.lower()
    with contextlib.suppress(InvalidInputError):
        return parse_time(text)
    try:
        offsets = msgspec.json.decode(text, type=dict[str, int])
    except msgspec.DecodeError:
        offsets = None
    if offsets is None or min(offsets.values(), default=0) < 0:
        raise InvalidInputError(
            "the option start is beginning, head, a time such as 2024-01-31T12:00:00Z, an age such "
            f'as 36h, or offsets such as {{"rides/part=000": 4096}}, not {text[:80]!r}.'
        )
    return offsets

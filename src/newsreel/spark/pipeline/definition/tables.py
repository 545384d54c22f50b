"""The tables that a pipeline defines, as values that know their lines in its file."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from newsreel.client.blocking import BlockingJournalClient
from newsreel.ingest import IngestReport
from newsreel.ingest.load.run import run_ingest
from newsreel.ingest.options import IngestOptions
from newsreel.model.errors import NewsreelError
from newsreel.model.yaml_source import Node
from newsreel.spark.jvm.errors import plain_errors
from newsreel.spark.pipeline.definition.transforms import Function, Sql

WARN, DROP, FAIL = "warn", "drop", "fail"


@dataclasses.dataclass(frozen=True)
class _Table:
    """`nodes` has what the file says under each key, so that an error can point at it."""

    name: str
    node: Node = dataclasses.field(repr=False, compare=False)
    nodes: Mapping[str, Node] = dataclasses.field(repr=False, compare=False)

    def at(self, *keys: str) -> Node:
        return next((self.nodes[key] for key in keys if key in self.nodes), self.node)


@dataclasses.dataclass(frozen=True)
class SelectorTable(_Table):
    """A name for journals that exist. Nothing is copied."""

    selector: str


@dataclasses.dataclass(frozen=True)
class FilesTable(_Table):
    files: list[str]
    key: str | None
    partitions: int | None
    options: IngestOptions
    folder: str

    def ingest(self, client: BlockingJournalClient, **how: Any) -> IngestReport:
        layout: dict[str, Any] = {"key": self.key, "partitions": self.partitions}
        return run_ingest(
            client, self.files, self.name, self.options, home=self.folder, **layout, **how
        )


@dataclasses.dataclass(frozen=True)
class Expectation:
    """`check` is an SQL condition on a row. `otherwise` is WARN, DROP or FAIL."""

    name: str
    check: str
    otherwise: str
    node: Node = dataclasses.field(repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class Watermark:
    """How late a row may be by the time in `column`, which may be written `table.column`."""

    column: str
    seconds: float
    node: Node = dataclasses.field(repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class QueryTable(_Table):
    """The tables in `streams` are read incrementally, and all others whole.

    A watermark's time may be up to `max_ahead` seconds ahead of its record's.
    """

    transform: Sql | Function
    streams: list[str]
    key: str | None
    partitions: int | None
    skip_gaps: bool
    max_bytes_per_trigger: int | None
    watermarks: list[Watermark]
    max_ahead: float
    deduplicate: list[str]
    final: bool
    expectations: list[Expectation]
    dead_letters: str | None
    start: str
    record_columns: tuple[str, ...]

    @property
    def letters(self) -> str:
        """Where rows are set aside. Bad records are only if `dead_letters` names it."""
        return self.dead_letters or f"{self.name}_dead_letters"

    @property
    def expects_future(self) -> bool:
        """Whether its times are rightly ahead of the clock, so that a watermark may follow them."""
        return "max_ahead" in self.nodes

    @property
    def drops(self) -> list[Expectation]:
        return [each for each in self.expectations if each.otherwise == DROP]


Definition: TypeAlias = SelectorTable | FilesTable | QueryTable


@dataclasses.dataclass(frozen=True)
class Pipeline:
    tables: dict[str, Definition]
    checkpoints: Path | None

    @property
    def dead_letters(self) -> dict[str, list[str]]:
        """For each table of dead letters that the file names, the queries that write to it."""
        writers: dict[str, list[str]] = {}
        for table in self.tables.values():
            if isinstance(table, QueryTable) and table.dead_letters:
                writers.setdefault(table.dead_letters, []).append(table.name)
        return writers


def describe_cycle(names: list[str]) -> str:
    return f"these tables form a cycle: {' reads '.join(names)}. Break it."


@contextlib.contextmanager
def blamed_on(node: Node) -> Iterator[None]:
    """Put the node's file and line before any error that does not already have a line of it."""
    try:
        with plain_errors():
            yield
    except NewsreelError as error:
        if not str(error).startswith(f"{node.source}:"):
            error.args = node.error(str(error)).args
        raise

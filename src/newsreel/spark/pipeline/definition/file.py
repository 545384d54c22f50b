"""Reading a pipeline file, with every check that needs neither a broker nor Spark."""

import glob
import graphlib
import os
import re
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from newsreel.ingest.options import IngestOptions
from newsreel.model.errors import InvalidInputError
from newsreel.model.selector import parse_selector
from newsreel.model.units import parse_duration, parse_size
from newsreel.model.yaml_source import Node, load_yaml
from newsreel.spark.options import BEGINNING, parse_record_columns, parse_start, with_zone
from newsreel.spark.pipeline.definition.tables import (
    DROP,
    FAIL,
    WARN,
    Definition,
    Expectation,
    FilesTable,
    Pipeline,
    QueryTable,
    SelectorTable,
    Watermark,
    blamed_on,
    describe_cycle,
)
from newsreel.spark.pipeline.definition.transforms import Function, Sql
from newsreel.tables.names import MAX_PARTITIONS, check_table_name

__all__ = ["FilesTable", "Pipeline", "read_pipeline"]

VERSION = 1
_ROW_KEYS = ("watermark", "max_ahead", "deduplicate", "emit", "expect", "dead_letters")
_READ_KEYS = ("start", "skip_gaps", "max_bytes_per_trigger")
_QUERY_KEYS = ("from", "key", "partitions", *_READ_KEYS, *_ROW_KEYS)
_KEYS = {
    "files": ("key", "partitions", "options", "dead_letters"),
    "selector": (),
    "sql": _QUERY_KEYS,
    "python": (*_QUERY_KEYS, "record_columns"),
}
_ALL_KEYS = tuple(dict.fromkeys([*_KEYS, *(key for keys in _KEYS.values() for key in keys)]))
_MAX_DELAY_SECONDS = 100 * 365 * 86400
_DEFAULT_AHEAD_SECONDS = 86400
_MAX_AHEAD_SECONDS = 10_000 * 365 * 86400
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def read_pipeline(path: Path) -> Pipeline:
    root = load_yaml(path)
    top = root.mapping(("version", "tables", "checkpoints"))
    if "version" in top and top["version"].integer() != VERSION:
        raise top["version"].error(f"this release reads only version {VERSION}. Upgrade newsreel.")
    nodes = top["tables"].mapping() if "tables" in top else {}
    if not nodes:
        raise top.get("tables", root).error("a pipeline needs at least one table under `tables:`.")
    folder = path.parent
    tables = {name: _table(name, node, folder) for name, node in nodes.items()}
    _check_distinct(tables.values())
    _check_dead_letters(tables)
    _check_no_cycle(tables)
    checkpoints = folder / _expanded(top["checkpoints"]) if "checkpoints" in top else None
    return Pipeline(tables, checkpoints)


def _table(name: str, node: Node, folder: Path) -> Definition:
    with blamed_on(node):
        check_table_name(name)
    nodes = node.mapping(_ALL_KEYS)
    kind = _kind(node, nodes)
    if kind == "selector":
        with blamed_on(nodes[kind]):
            parse_selector(_text(nodes[kind]))
        return SelectorTable(name, node, nodes, _text(nodes[kind]))
    key = _text(nodes["key"]) if "key" in nodes else None
    partitions = _partitions(nodes["partitions"]) if "partitions" in nodes else None
    dead_letters = _table_name(nodes["dead_letters"]) if "dead_letters" in nodes else None
    if kind == "files":
        files = [_pattern(item, folder) for item in _some(nodes[kind])]
        options = _options(nodes.get("options"), dead_letters)
        return FilesTable(
            name, node, nodes, files, key, partitions, options, os.path.abspath(folder)
        )
    text = _text(nodes[kind])
    with blamed_on(nodes[kind]):
        transform = Sql(text) if kind == "sql" else Function.find(text, folder)
    return QueryTable(
        name,
        node,
        nodes,
        transform,
        streams=_texts(nodes.get("from")),
        key=key,
        partitions=partitions,
        skip_gaps="skip_gaps" in nodes and nodes["skip_gaps"].boolean(),
        max_bytes_per_trigger=_size(nodes["max_bytes_per_trigger"])
        if "max_bytes_per_trigger" in nodes
        else None,
        watermarks=_watermarks(nodes["watermark"]) if "watermark" in nodes else [],
        max_ahead=_ahead(nodes["max_ahead"]) if "max_ahead" in nodes else _DEFAULT_AHEAD_SECONDS,
        deduplicate=_texts(nodes.get("deduplicate")),
        final="emit" in nodes and _choice(nodes["emit"], ("changes", "final")) == "final",
        expectations=_expectations(nodes["expect"]) if "expect" in nodes else [],
        dead_letters=dead_letters,
        start=_start(nodes["start"]) if "start" in nodes else BEGINNING,
        record_columns=_record_columns(nodes["record_columns"])
        if "record_columns" in nodes
        else (),
    )


def _start(node: Node) -> str:
    with blamed_on(node):
        parse_start(text := _text(node), "this")
    return with_zone(text)


def _record_columns(node: Node) -> tuple[str, ...]:
    with blamed_on(node):
        return parse_record_columns(",".join(_texts(node)), "this")


def _kind(node: Node, nodes: Mapping[str, Node]) -> str:
    kinds = [key for key in nodes if key in _KEYS]
    if not kinds:
        raise node.error("say what the table is made of, with files, selector, sql or python.")
    if len(kinds) > 1:
        raise nodes[kinds[1]].error(f"the table already has {kinds[0]}. Keep one of the two.")
    for key in nodes:
        if key not in (kinds[0], *_KEYS[kinds[0]]):
            remedy = "Put it on a table that reads this one" if key in _ROW_KEYS else "Remove it"
            raise nodes[key].error(f"this has no meaning beside {kinds[0]}. {remedy}.")
    return kinds[0]


def _text(node: Node) -> str:
    if node.is_null or not node.text().strip():
        raise node.error("this is empty. Give it a value, or remove it.")
    return node.text()


def _some(node: Node) -> list[Node]:
    if not node.items():
        raise node.error("this is empty. Name at least one.")
    return node.items()


def _texts(node: Node | None) -> list[str]:
    return [] if node is None else list(dict.fromkeys(map(_text, _some(node))))


def _choice(node: Node, choices: tuple[str, ...]) -> str:
    if (value := _text(node).lower()) not in choices:
        raise node.error(f"write {' or '.join(choices)}, not {node.text()!r}.")
    return value


def _table_name(node: Node) -> str:
    with blamed_on(node):
        check_table_name(_text(node))
    return node.text()


def _entries(node: Node, example: str) -> dict[str, Node]:
    if not (node.is_mapping and node.mapping()):
        raise node.error(f"write this as in `{node.field.rpartition('.')[2]}: {example}`.")
    return node.mapping()


def _watermarks(node: Node) -> list[Watermark]:
    found = []
    for column, delay in _entries(node, "{time: 10m}").items():
        with blamed_on(delay):
            if not 0 <= (seconds := parse_duration(_text(delay))) <= _MAX_DELAY_SECONDS:
                raise InvalidInputError("give a delay from 0 to 100 years.")
        found.append(Watermark(column, seconds, delay))
    return found


def _ahead(node: Node) -> float:
    with blamed_on(node):
        if not 0 <= (seconds := parse_duration(_text(node))) <= _MAX_AHEAD_SECONDS:
            raise InvalidInputError("give a time from 0 to 10,000 years.")
    return seconds


def _expectations(node: Node) -> list[Expectation]:
    found = []
    for name, entry in _entries(node, "{positive: {check: amount > 0, otherwise: drop}}").items():
        parts = entry.mapping(("check", "otherwise")) if entry.is_mapping else {"check": entry}
        if "check" not in parts:
            raise entry.error("give the condition that a row must meet, as `check:`.")
        otherwise = (
            _choice(parts["otherwise"], (WARN, DROP, FAIL)) if "otherwise" in parts else FAIL
        )
        found.append(Expectation(name, _text(parts["check"]), otherwise, entry))
    return found


def _partitions(node: Node) -> int:
    if not 1 <= node.integer() <= MAX_PARTITIONS:
        raise node.error(f"a table has 1 to {MAX_PARTITIONS} partitions.")
    return node.integer()


def _size(node: Node) -> int:
    with blamed_on(node):
        if (size := parse_size(node.text())) < 1:
            raise InvalidInputError("give at least one byte.")
    return size


def _pattern(node: Node, folder: Path) -> str:
    """A file, folder or glob, from the pipeline's own folder, whose name is never a glob."""
    written = _expanded(node)
    path = os.path.join(folder, written)
    if os.path.exists(path) or glob.escape(written) == written:
        return path
    return os.path.join(glob.escape(str(folder)), written)


def _expanded(node: Node) -> str:
    """A path with `~` and `${VARIABLE}` filled in."""

    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise node.error(f"the environment variable {match[1]} is not set. Set it.")
        return os.environ[match[1]]

    return os.path.expanduser(_VARIABLE.sub(value, _text(node)))


def _options(node: Node | None, dead_letters: str | None) -> IngestOptions:
    """The flags of `newsreel ingest`, with `_` for `-`."""
    if node is None:
        return IngestOptions(dead_letters=dead_letters)
    types = typing.get_type_hints(IngestOptions)
    del types["start_over"]  # It would add the rows again on every run.
    del types["dead_letters"]  # It stands beside `options`, as it does for a query.
    given = {key: _option(key, value, types[key]) for key, value in node.mapping(types).items()}
    with blamed_on(node):
        return IngestOptions(**given, dead_letters=dead_letters)


def _option(key: str, node: Node, annotation: Any) -> Any:
    kind = next(iter(typing.get_args(annotation)), annotation)
    if typing.get_origin(annotation) is dict:
        return {name: value.text() for name, value in node.mapping().items()}
    if typing.get_origin(kind) is tuple:
        return tuple(item.text() for item in node.items())
    if kind is int:
        return _size(node) if key.endswith("size") else node.integer()
    return node.boolean() if kind is bool else node.text()


def _check_distinct(tables: Iterable[Definition]) -> None:
    seen: dict[str, str] = {}
    for table in tables:
        if (other := seen.setdefault(table.name.casefold(), table.name)) != table.name:
            raise table.node.error(f"SQL cannot tell this table from {other!r}. Rename one.")


def _check_dead_letters(tables: Mapping[str, Definition]) -> None:
    defined = {name.casefold() for name in tables}
    of_files = {t.options.dead_letters for t in tables.values() if isinstance(t, FilesTable)}
    for table in tables.values():
        if "dead_letters" not in table.nodes:
            continue
        node = table.nodes["dead_letters"]
        if node.text().casefold() in defined:
            raise node.error(f"the pipeline already has a table {node.text()!r}. Name a new one.")
        if isinstance(table, QueryTable) and node.text() in of_files:
            raise node.error(
                "files and queries cannot share their dead letters. Name another table."
            )


def _check_no_cycle(tables: Mapping[str, Definition]) -> None:
    """Tables that only a query's SQL names are found later, by Spark."""
    graph = {t.name: t.streams for t in tables.values() if isinstance(t, QueryTable)}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        raise tables[cycle[0]].at("from").error(describe_cycle(cycle)) from None

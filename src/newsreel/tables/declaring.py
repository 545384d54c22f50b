"""Files that say what tables are to be, and bringing the tables to that."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from newsreel.client import tables as listed
from newsreel.client.journals import JournalClient
from newsreel.formats.framing import content_type_of
from newsreel.formats.keys.label import check_key
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import Schema, check_schema
from newsreel.model.spec import Change
from newsreel.model.spec_yaml import dump_yaml
from newsreel.model.table_changes import Alteration, extension
from newsreel.model.units import format_duration
from newsreel.model.yaml_source import Node, parse_yaml
from newsreel.tables.altering import alter
from newsreel.tables.description import Table, describe
from newsreel.tables.making import build_specs, make_journals, next_build
from newsreel.tables.names import check_partitions, check_table_name
from newsreel.tables.operations import Definition, create_table, retention_seconds

_KEYS = ("name", "framing", "key", "partitions", "retention", "schema")


class Declared(NamedTuple):
    """`node` is where its file has it."""

    table: Definition
    node: Node


def parse_tables(content: bytes, source: str) -> list[Declared]:
    """Each document is a table, or a list of them."""
    found = [_parse(node) for document in parse_yaml(content, source) for node in document.items()]
    if not found:
        raise InvalidInputError(f"{source} names no table. Begin one with `name:`.")
    return found


def format_table(table: Table) -> str:
    document = {
        "name": table.name,
        "framing": table.framing,
        "key": table.key,
        "partitions": table.partitions,
        "retention": format_duration(table.retention) if table.retention else None,
        "schema": table.schema,
    }
    return dump_yaml({key: value for key, value in document.items() if value is not None})


async def apply_tables(
    client: JournalClient, declared: Sequence[Declared], *, dry_run: bool = False
) -> dict[str, str]:
    """What became of each table, in words. All are checked before any is changed."""
    first: dict[str, Node] = {}
    for table, node in declared:
        if (other := first.setdefault(table.name.casefold(), node)) is not node:
            raise node.error(f"{other.source}:{other.line} names {table.name!r} too. Keep one.")
    outcomes = {}
    for is_trial in (True,) if dry_run else (True, False):
        for table, node in declared:
            with _at(node):
                outcomes[table.name] = await _apply(client, table, is_trial)
    return outcomes


async def _apply(client: JournalClient, wanted: Definition, dry_run: bool) -> str:
    table = await listed.look_up(client, wanted.name)
    if table is None:
        if dry_run:
            build = await next_build(client, wanted.name)
            specs = build_specs(wanted.specs[0], len(wanted.specs), build)
            await make_journals(client, specs, dry_run=True)
        else:
            await create_table(client, wanted)
        return "created"
    _check_fixed_parts(table, wanted)

    def plan(schema: Schema | None) -> Alteration:
        return _alteration(wanted, schema)

    change = plan(table.schema)
    done = [f"added {name}" for name in change.add] + [f"widened {name}" for name in change.widen]
    if wanted.partitions not in (None, len(table.journals)):
        done.append(f"grown to {wanted.partitions} partitions")
    table = await alter(client, table, plan, wanted.partitions, dry_run=dry_run)
    if wanted.retention is not None and wanted.retention != describe(table).retention:
        await client.apply(*_with_retention(table, wanted.retention), dry_run=dry_run)
        done.append(f"retention set to {format_duration(wanted.retention)}")
    return ", ".join(done) or "unchanged"


def _check_fixed_parts(table: listed.Table, wanted: Definition) -> None:
    if table.problem:
        raise InvalidInputError(table.problem)
    if wanted.content_type not in (None, table.content_type):
        raise InvalidInputError(
            f"table {table.name!r} holds {table.content_type}, and that cannot change. "
            "Leave `framing` out, or use another table."
        )
    if wanted.key not in (None, table.key):
        has = f"the key {table.key!r}" if table.key else "no key"
        raise InvalidInputError(
            f"table {table.name!r} has {has}, not {wanted.key!r}. Correct `key` or leave it out. "
            f"To rename the column, use `newsreel tables alter {table.name} --rename`."
        )


def _alteration(wanted: Definition, schema: Schema | None) -> Alteration:
    if wanted.schema is None:
        return Alteration()
    for name in schema or ():
        if name not in wanted.schema:
            raise InvalidInputError(
                f"table {wanted.name!r} has a column {name!r}, which is missing here. List it, "
                f"or first run `newsreel tables alter {wanted.name}` with --rename or --drop."
            )
    return extension(schema, wanted.schema)


def _with_retention(table: listed.Table, seconds: float) -> Iterator[Change]:
    for journal in table.journals:
        fragment = replace(journal.spec.fragment, retention=seconds)
        # With no schema, it says nothing about columns that may be changing meanwhile.
        schema = None if table.record else journal.spec.schema
        spec = replace(journal.spec, fragment=fragment, schema=schema)
        yield Change(journal.name, spec, journal.revision)


def _parse(node: Node) -> Declared:
    entries = {key: one for key, one in node.mapping(_KEYS).items() if not one.is_null}
    if "name" not in entries:
        raise node.error("a table needs a `name`.")
    given: dict[str, Any] = {}
    if "schema" in entries:
        given["schema"] = _parse_schema(entries["schema"])
    checks = {
        "name": check_table_name,
        "framing": content_type_of,
        "key": lambda key: check_key(key, given.get("schema")),
        "partitions": check_partitions,
        "retention": retention_seconds,
    }
    for key in filter(entries.__contains__, checks):
        given[key] = entries[key].integer() if key == "partitions" else entries[key].text()
        with _at(entries[key]):
            checks[key](given[key])
    with _at(node):
        return Declared(Definition(**given), node)


def _parse_schema(node: Node) -> Schema:
    schema: Schema = {}
    for name, kind in node.mapping().items():
        text = kind.text()
        with _at(kind):
            schema |= check_schema({name: text})
    with _at(node):
        return check_schema(schema)


@contextlib.contextmanager
def _at(node: Node) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise node.error(str(error)) from None

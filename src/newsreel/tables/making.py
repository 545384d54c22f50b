"""Making a table, and extending one that exists."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from newsreel.client.tables import Table, find_table, list_tables, table_named
from newsreel.formats.framing import JSON_LINES, content_type_of, framing_for
from newsreel.formats.key_column import check_key, key_label
from newsreel.model.errors import ConflictError, InvalidInputError
from newsreel.model.labels import CONTENT_TYPE, TABLE
from newsreel.model.schema import Schema, check_evolution, check_schema, merge_schemas
from newsreel.model.spec import Change, JournalSpec
from newsreel.tables.deletion import check_inherited_rows, how_to_erase
from newsreel.tables.names import (
    Place,
    builds_of,
    check_partitions,
    check_table_name,
    journal_name,
    place_after,
)

if TYPE_CHECKING:
    from newsreel.client.blocking import BlockingJournalClient

_APPLY_ATTEMPTS = 10


def table_specs(
    name: str,
    schema: Schema | None,
    partitions: int = 1,
    content_type: str | None = None,
    labels: Mapping[str, Any] | None = None,
    key: str | None = None,
    place: Place | None = None,
    **spec_fields: Any,
) -> list[JournalSpec]:
    check_table_name(name)
    check_partitions(partitions)
    all_labels = {**(labels or {}), **key_label(key), TABLE: name}
    all_labels[CONTENT_TYPE] = content_type_of(
        content_type or all_labels.get(CONTENT_TYPE, JSON_LINES)
    )
    schema = None if schema is None else check_schema(schema)
    check_key(key, schema)
    first = JournalSpec(journal_name(name, 0), all_labels, schema=schema, **spec_fields)
    framing_for(first)  # Refuses a schema that this framing cannot carry.
    build, _, stores = place or Place(1)
    if stores and not first.fragment.stores:
        first = replace(first, fragment=replace(first.fragment, stores=stores))
    return [replace(first, name=journal_name(name, i, build)) for i in range(partitions)]


def place_for(client: "BlockingJournalClient", name: str) -> Place:
    return place_after(name, client._deleted(f"{name}/"))


def ensure_table(
    client: "BlockingJournalClient",
    name: str,
    schema: Schema | None,
    *,
    partitions: int | None = None,
    content_type: str | None = None,
    labels: Mapping[str, Any] | None = None,
    key: str | None = None,
    **spec_fields: Any,
) -> Table:
    """Make a table, or give one that exists more columns, wider types or more partitions.

    `labels`, `key` and `spec_fields` apply only to a new table.
    """
    check_table_name(name)
    for attempt in itertools.count(1):
        table, place = table_named(client, name), Place(1)
        if table is None:
            place = place_for(client, name)
            # After that, in case another writer has brought the deleted journals back meanwhile.
            if _is_taken(client, name):
                continue
            count = _first_partitions(name, partitions, place)
            specs = table_specs(
                name, schema, count, content_type, labels, key, place, **spec_fields
            )
            changes = [Change(spec.name, spec, 0) for spec in specs]
        elif not (changes := _extension(table, schema, partitions, content_type)):
            return table
        try:
            client.apply(*changes)
        except ConflictError as error:
            # Usually another writer got there first, and the next look finds its table.
            if attempt >= _APPLY_ATTEMPTS:
                raise ConflictError(
                    f"cannot set up the table {name!r}: {error} If that journal belongs to "
                    "something else, choose another table name."
                ) from None
        else:
            if place.old_partitions:
                check_inherited_rows(client, find_table(client, name))
    raise AssertionError("unreachable")


def _is_taken(client: "BlockingJournalClient", name: str) -> bool:
    alike = [one.name for one in list_tables(client) if one.name.casefold() == name.casefold()]
    if alike and name not in alike:
        raise InvalidInputError(
            f"there is a table {alike[0]!r}, which SQL could not tell from {name!r}. "
            "Write its name as it is, or choose another."
        )
    return bool(alike)


def _first_partitions(name: str, wanted: int | None, place: Place) -> int:
    if wanted is not None and 0 < wanted < place.old_partitions:
        raise ConflictError(
            f"a deleted table {name!r} left rows in {place.old_partitions} partitions, and only "
            f"some would come back. Leave the number out. {how_to_erase(name)}"
        )
    return place.old_partitions or 1 if wanted is None else wanted


def _extension(
    table: Table, schema: Schema | None, partitions: int | None, content_type: str | None
) -> list[Change]:
    if content_type and content_type_of(content_type) != table.content_type:
        raise InvalidInputError(
            f"table {table.name!r} holds {table.content_type}, not {content_type}. "
            "Leave the format out, or use another table."
        )
    merged = table.schema
    if schema is not None:
        merged = merge_schemas(merged, check_schema(schema)) if merged else check_schema(schema)
    changes = []
    for journal in table.journals:
        spec = replace(journal.spec, schema=merged)
        if journal.spec.schema != merged:
            check_evolution(journal.spec.schema, merged, table.content_type)
            framing_for(spec)
            changes.append(Change(spec.name, spec, journal.revision))
    for name in _new_journal_names(table, partitions):
        changes.append(Change(name, replace(spec, name=name), 0))
    return changes


def _new_journal_names(table: Table, partitions: int | None) -> list[str]:
    if partitions is None:
        return []
    check_partitions(partitions)
    taken = set(table.journal_names)
    if partitions < len(taken):
        raise InvalidInputError(
            f"table {table.name!r} has {len(taken)} partitions and cannot shrink to "
            f"{partitions}. Leave the number out, or use another table."
        )
    build = max(builds_of(table.name, taken), default=1)
    names = (journal_name(table.name, index, build) for index in range(partitions))
    return [name for name in names if name not in taken][: partitions - len(taken)]

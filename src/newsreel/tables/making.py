"""Making a table. Every table that newsreel makes is made here."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.journals import JournalClient, deleted_journals
from newsreel.client.tables import Table, look_up, tables_of
from newsreel.formats.framing import JSON_LINES, content_type_of, framing_for
from newsreel.formats.keys.label import check_key, key_label
from newsreel.model.errors import ConflictError, InvalidInputError
from newsreel.model.labels import CONTENT_TYPE, TABLE
from newsreel.model.schema import Schema, check_schema
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.table_changes import check_not_reserved
from newsreel.store.bookkeeping import is_our_folder
from newsreel.tables.altering import ATTEMPTS, extend
from newsreel.tables.names import builds_of, check_partitions, check_table_name, journal_name


def table_specs(
    name: str,
    schema: Schema | None,
    partitions: int = 1,
    content_type: str | None = None,
    labels: Mapping[str, Any] | None = None,
    key: str | None = None,
    **spec_fields: Any,
) -> list[JournalSpec]:
    """The specs of a table's first build. It refuses a table that could not work."""
    check_table_name(name)
    if is_our_folder(name):
        raise InvalidInputError(
            f"newsreel keeps journals of its own under {name!r}. Choose another table name."
        )
    check_partitions(partitions)
    all_labels = {**(labels or {}), **key_label(key), TABLE: name}
    all_labels[CONTENT_TYPE] = content_type_of(
        content_type or all_labels.get(CONTENT_TYPE, JSON_LINES)
    )
    schema = None if schema is None else check_schema(schema)
    check_not_reserved(schema or ())
    check_key(key, schema)
    first = JournalSpec(journal_name(name, 0), all_labels, schema=schema, **spec_fields)
    framing_for(first)  # Refuses a schema that this framing cannot carry.
    return build_specs(first, partitions, 1)


def build_specs(model: JournalSpec, partitions: int, build: int) -> list[JournalSpec]:
    """Partitions that are all like `model`, under the names of one build of its table."""
    table = model.label(TABLE)
    return [replace(model, name=journal_name(table, index, build)) for index in range(partitions)]


async def next_build(client: JournalClient, name: str, replacing: Iterable[str] = ()) -> int:
    """A build after those of the table's deleted journals, and of those that are about to go."""
    deleted = (one.name for one in await deleted_journals(client, f"{name}/"))
    return 1 + max(builds_of(name, [*deleted, *replacing]), default=0)


async def make_journals(
    client: JournalClient,
    specs: Sequence[JournalSpec],
    replacing: Iterable[str] = (),
    *,
    dry_run: bool = False,
) -> None:
    """Give one table these journals, which must be new, and delete the others in the same apply.

    If it keeps none of the journals that it had, it is another table from then on.
    """
    name = specs[0].label(TABLE)
    names = [one.name for one in tables_of(await client.journals(TABLE))]
    alike = [other for other in names if other.casefold() == name.casefold()]
    if alike and name not in alike:
        raise InvalidInputError(
            f"there is a table {alike[0]!r}, which SQL could not tell from {name!r}. "
            "Write its name as it is, or choose another."
        )
    gone = (Change(journal, None) for journal in replacing)
    await client.apply(*(Change(spec.name, spec, 0) for spec in specs), *gone, dry_run=dry_run)


async def find_or_make(client: JournalClient, specs: Sequence[JournalSpec]) -> tuple[Table, bool]:
    """The table that these `table_specs` name, as it is, and whether it had to be made."""
    name, is_new = specs[0].label(TABLE), False
    for attempt in itertools.count(1):
        if (table := await look_up(client, name)) is not None:
            return table, is_new
        build = await next_build(client, name)
        try:
            await make_journals(client, build_specs(specs[0], len(specs), build))
            is_new = True
        except ConflictError as error:
            # Usually another writer got there first, and the next look finds its table.
            if attempt >= ATTEMPTS:
                raise ConflictError(
                    f"cannot set up the table {name!r}: {error} If that journal belongs to "
                    "something else, choose another table name."
                ) from None
    raise AssertionError("unreachable")


async def make_or_extend(
    client: JournalClient,
    /,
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
    if (table := await look_up(client, name)) is None:
        count = 1 if partitions is None else partitions
        specs = table_specs(name, schema, count, content_type, labels, key, **spec_fields)
        table, _ = await find_or_make(client, specs)
    if content_type and content_type_of(content_type) != table.content_type:
        raise InvalidInputError(
            f"table {name!r} holds {table.content_type}, not {content_type}. "
            "Leave the format out, or use another table."
        )
    return await extend(client, table, schema, partitions)


def ensure_table(
    client: BlockingJournalClient, name: str, schema: Schema | None, **options: Any
) -> Table:
    """`make_or_extend`, for a blocking client."""
    return inner(client).call(make_or_extend, name, schema, **options)

"""The clients' methods on tables. Users' arguments are checked here."""

import datetime
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from newsreel.client import tables as listed
from newsreel.client.journals import JournalClient
from newsreel.formats.framing import CSV
from newsreel.model.errors import ConflictError, InvalidInputError
from newsreel.model.labels import CONTENT_TYPE, TABLE, make_labels
from newsreel.model.schema import check_schema
from newsreel.model.spec import FragmentSpec
from newsreel.model.table_changes import Alteration
from newsreel.tables import deletion
from newsreel.tables.altering import alter
from newsreel.tables.description import Table, describe
from newsreel.tables.making import find_or_make, table_specs
from newsreel.tables.names import check_partitions

Duration: TypeAlias = float | str | datetime.timedelta


class Definition:
    """What a table is asked to be. None leaves a choice to the table, or else to the default."""

    def __init__(
        self,
        name: str,
        *,
        schema: Mapping[str, str] | None = None,
        key: str | None = None,
        partitions: int | None = None,
        framing: str | None = None,
        retention: Duration | None = None,
    ) -> None:
        _check_name(name)
        if not isinstance(key, str | None):
            raise InvalidInputError(f"key is the name of one column, such as 'id', not {key!r}.")
        if not isinstance(framing, str | None) or framing == "":
            raise InvalidInputError(f"framing is a name such as 'jsonl', not {framing!r}.")
        self.name = name
        self.schema = None if schema is None else check_schema(_texts("schema", schema, "bigint"))
        self.key = key
        self.partitions = partitions
        self.retention = None if retention is None else retention_seconds(retention)
        self.specs = table_specs(
            name,
            self.schema,
            1 if partitions is None else partitions,
            framing,
            key=key,
            fragment=FragmentSpec(retention=self.retention or 0),
        )
        self.content_type = framing and self.specs[0].label(CONTENT_TYPE)
        if key is not None and schema is None and self.content_type == CSV:
            raise InvalidInputError(
                "CSV rows name no columns, so a table with a key needs a --type for each column, "
                "or a schema."
            )


def retention_seconds(given: Duration) -> float:
    # A spec takes a negative one to mean forever, as Gazette does. Here it is a slip.
    is_negative = str(given).lstrip().startswith("-")
    try:
        if not is_negative:
            return FragmentSpec(retention=given).retention
    except InvalidInputError:
        pass
    raise InvalidInputError(
        f"retention is a duration such as '30d' or '12h', or 0 for ever, not {given!r}."
    )


async def create_table(client: JournalClient, wanted: Definition) -> tuple[Table, bool]:
    """The table, and whether it had to be made."""
    table, is_new = await find_or_make(client, wanted.specs)
    if table.problem:
        raise InvalidInputError(table.problem)
    if difference := _difference(table, wanted):
        raise ConflictError(
            f"there is a table {wanted.name!r} already, with {difference}. Compare it with "
            f"`newsreel tables show {wanted.name}`, and change it or choose another name."
        )
    return describe(table), is_new


async def alter_table(
    client: JournalClient,
    name: str,
    *,
    add: Mapping[str, str] | None = None,
    widen: Mapping[str, str] | None = None,
    rename: Mapping[str, str] | None = None,
    drop: str | Iterable[str] | None = None,
    partitions: int | None = None,
    dry_run: bool = False,
) -> Table:
    change = Alteration(
        add=_texts("add", add, "bigint"),
        widen=_texts("widen", widen, "bigint"),
        rename=_texts("rename", rename, "new_name"),
        drop=_names(drop),
    )
    if partitions is not None:
        check_partitions(partitions)
    table = await usable_table(client, name)
    return describe(await alter(client, table, lambda _: change, partitions, dry_run=dry_run))


async def delete_table(client: JournalClient, name: str) -> None:
    _check_name(name)
    await deletion.delete(client, await deletion.plan_deletion(client, name))


async def table(client: JournalClient, name: str) -> Table:
    return describe(await find(client, name))


async def tables(client: JournalClient) -> list[Table]:
    return list(map(describe, listed.tables_of(await client.journals(TABLE))))


async def find(client: JournalClient, name: str) -> listed.Table:
    """A label may name a table in ways that newsreel would not, so any such name will do."""
    _check_name(name)
    try:
        make_labels({TABLE: name or " "})
    except InvalidInputError:
        raise InvalidInputError(
            f"{name[:200]!r} cannot name a table. See the names with `newsreel tables list`."
        ) from None
    return await listed.require_table(client, name)


async def usable_table(client: JournalClient, name: str) -> listed.Table:
    found = await find(client, name)
    if found.problem:
        raise InvalidInputError(found.problem)
    return found


def _difference(table: listed.Table, wanted: Definition) -> str | None:
    """Only what was asked for counts, and a table that has since been altered still has that."""
    columns = table.record.columns if table.record else ()
    keys = {one.name for column in columns if column.name == table.key for one in column.versions}
    if wanted.key not in (None, table.key, *keys):
        return "another key" if table.key else "no key"
    if (wanted.partitions or 1) > len(table.journals):
        return "fewer partitions"
    if wanted.content_type not in (None, table.content_type):
        return "another framing"
    if wanted.retention not in (None, describe(table).retention):
        return "another retention"
    had = {(one.name, one.type) for column in columns for one in column.versions}
    for name, kind in (wanted.schema or {}).items():
        if (name, kind) not in had and (table.schema or {}).get(name) != kind:
            return f"no column {name!r} of that type"
    return None


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise InvalidInputError(f"a table's name is text, not a {type(name).__name__}.")


def _texts(argument: str, given: object, example: str) -> dict[str, str]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and all(
        isinstance(text, str) for pair in given.items() for text in pair
    ):
        return dict(given)
    raise InvalidInputError(
        f"{argument} maps columns to text, as in {{'id': {example!r}}}, and is not {given!r:.200}."
    )


def _names(given: object) -> tuple[str, ...]:
    if given is None or isinstance(given, str):
        return () if given is None else (given,)
    if isinstance(given, Iterable) and not isinstance(given, Mapping):
        names = tuple(given)
        if all(isinstance(name, str) for name in names):
            return names
    raise InvalidInputError(f"drop is a column's name or a list of them, not {given!r:.200}.")

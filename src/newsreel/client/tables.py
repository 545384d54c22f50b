"""Tables: the journals that carry one `table` label."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from newsreel.client.blocking import inner
from newsreel.formats.evolved import slots_of, table_framing
from newsreel.formats.framing import AVRO, CSV, JSON_LINES, PROTOBUF, Framing, framing_for
from newsreel.formats.keys.label import recorded_key
from newsreel.model.errors import (
    InvalidInputError,
    TableNotFoundError,
    suggestion,
)
from newsreel.model.labels import CONTENT_TYPE, TABLE, values_of
from newsreel.model.schema import Schema, check_evolution, may_round
from newsreel.model.selector import parse_selector
from newsreel.model.table import UUID_KEY, UUID_KEY_LABEL, TableRecord, tables_named
from newsreel.model.table_changes import from_specs, widest_schema
from newsreel.model.values import Journal

if TYPE_CHECKING:
    from newsreel.client.blocking import BlockingJournalClient
    from newsreel.client.journals import JournalClient


@dataclasses.dataclass(frozen=True)
class Table:
    """One or more journals, in ascending order of name, that are read as one."""

    name: str
    journals: list[Journal]
    selector: str

    @property
    def journal_names(self) -> list[str]:
        return [journal.name for journal in self.journals]

    @functools.cached_property
    def record(self) -> TableRecord | None:
        """None for the journals of several tables, and for a table that has no record yet."""
        first = self.journals[0].table
        return first if all(one.table is first for one in self.journals) else None

    @functools.cached_property
    def problem(self) -> str:
        """Why its journals make up no table, and what to do; empty if they do."""
        unreadable = next((one.problem for one in self.journals if one.problem), "")
        if unreadable or self.record is not None:
            return unreadable
        for journal in self.journals:
            if len(tables := tables_named(journal.spec)) > 1:
                return (
                    f"{journal.name!r} is part of the tables {' and '.join(map(repr, tables))}. "
                    "Leave it one label `table`, with `newsreel journals edit`."
                )
        try:
            from_specs(self.name, [journal.spec for journal in self.journals])
        except InvalidInputError as error:
            mend = f" Mend its journals with `newsreel journals edit -l {self.selector}`."
            return str(error) + mend * ("journals edit" not in str(error))
        return ""

    @functools.cached_property
    def schema(self) -> Schema | None:
        """The widest of its journals' schemas, which differ only if it has no record."""
        schema = widest_schema(self.name, [journal.spec for journal in self.journals])
        return schema and dict(schema)

    @property
    def content_type(self) -> str:
        return self._shared_label(CONTENT_TYPE, JSON_LINES)

    @property
    def key(self) -> str | None:
        return recorded_key([journal.spec for journal in self.journals])

    def framing(self, schema: Schema | None = None) -> Framing:
        """One framing for all its journals. `schema` stands in if none is recorded."""
        self._shared_label(CONTENT_TYPE, JSON_LINES)
        self._shared_label(UUID_KEY_LABEL, UUID_KEY)
        first = self.journals[0]
        if self.record is None:
            self._check_stored_alike()
        if _has_evolved(first):
            return framing_of(first)
        return framing_for(msgspec.structs.replace(first.spec, schema=self.schema or schema))

    def _check_stored_alike(self) -> None:
        """Refuse journals of several tables, if one framing would misread some of them."""
        tables = {journal.spec.label(TABLE): journal for journal in self.journals}
        members, widest = list(tables.values()), self.schema or {}
        if len(tables) < 2:
            return
        if any(map(_has_evolved, members)):
            alike = len({one.table and slots_of(one.table) for one in members}) == 1
        else:
            schemas = (one.spec.schema for one in members if one.spec.schema)
            alike = all(_reads_as(own, widest, self.content_type) for own in schemas)
        if not alike:
            names = ", ".join(repr(name or one.name) for name, one in sorted(tables.items())[:20])
            raise InvalidInputError(
                f"{self.selector!r} selects journals of {names}, which store their columns "
                "differently. Read each by itself."
            )

    def _shared_label(self, label: str, default: str) -> str:
        values = sorted({journal.spec.label(label, default) for journal in self.journals})
        if len(values) > 1:
            raise InvalidInputError(
                f"the journals of {self.name!r} differ in their {label}: {', '.join(values)}. "
                "Select those of one kind."
            )
        return values[0]


def framing_of(journal: Journal, type: Any = None) -> Framing:
    """It takes and gives rows by the names that the journal's table has for its columns today."""
    if journal.table and _has_evolved(journal):
        return table_framing(journal.table, type)
    return framing_for(journal.spec, type)


def _has_evolved(journal: Journal) -> bool:
    return journal.table is not None and not journal.table.is_stored_as_named


def _reads_as(own: Schema, widest: Schema, content_type: str) -> bool:
    if content_type in (CSV, PROTOBUF, AVRO):
        try:
            check_evolution(own, widest, content_type)
        except InvalidInputError:
            return False
    return not any(may_round(kind, widest[name]) for name, kind in own.items())


def list_tables(client: "BlockingJournalClient") -> list[Table]:
    return tables_of(client.journals(TABLE))


def tables_of(journals: Sequence[Journal]) -> list[Table]:
    by_name: dict[str, list[Journal]] = {}
    for journal in journals:
        for name in values_of(journal.spec.labels, TABLE):
            by_name.setdefault(name, []).append(journal)
    return [_table(name, members) for name, members in sorted(by_name.items()) if name]


async def look_up(client: "JournalClient", name: str) -> Table | None:
    tables = tables_of(await client.journals(f"{TABLE}={name}"))
    return next((table for table in tables if table.name == name), None)


async def require_table(client: "JournalClient", name: str) -> Table:
    if (table := await look_up(client, name)) is None:
        raise no_table(name, [one.name for one in tables_of(await client.journals(TABLE))])
    return table


def table_named(client: "BlockingJournalClient", name: str) -> Table | None:
    return inner(client).call(look_up, name)


def find_table(client: "BlockingJournalClient", name: str) -> Table:
    tables = {table.name: table for table in list_tables(client)}
    if name not in tables:
        raise no_table(name, list(tables))
    if any(journal.problem for journal in tables[name].journals):
        client.journals(tables[name].selector)  # Raises it.
    return tables[name]


def select_table(client: "BlockingJournalClient", selector: str) -> Table:
    """The journals that match any selector, as one table."""
    journals = inner(client).call(matching, selector)
    return Table(journals[0].spec.label(TABLE, selector), journals, selector)


def _nothing_matches(selector: str, journals: Sequence[Journal]) -> TableNotFoundError:
    """The error for a selector that matches none of `journals`."""
    tables = [table.name for table in tables_of(journals)]
    names = [journal.name for journal in journals]
    hint = ""
    if selector in names:
        hint = f" For the journal, write 'name={selector}'."
    for term in parse_selector(selector).include:
        if term.name == TABLE and term.value and term.value not in tables:
            return no_table(term.value, tables)
        if term.name in tables:
            hint = f" For the table, write '{TABLE}={term.name}'."
        elif term.name == "name":
            hint = suggestion(term.value, names)
    return TableNotFoundError(
        f"no journal matches the selector {selector!r}."
        + (hint or " See the labels with `newsreel journals list`.")
    )


async def matching(client: "JournalClient", selector: str) -> list[Journal]:
    """The journals that match, of which there must be one."""
    journals = await client.journals(selector)
    if not journals:
        raise _nothing_matches(selector, await client.journals())
    return journals


def no_table(name: str, known: list[str]) -> TableNotFoundError:
    others = f" The tables are {', '.join(known[:20])}." if known else " There are no tables yet."
    hint = suggestion(name, known) or f"{others} `newsreel ingest` or `tables create` makes one."
    return TableNotFoundError(f"there is no table {name!r}.{hint}")


def _table(name: str, journals: list[Journal]) -> Table:
    return Table(name, journals, f"{TABLE}={name}")

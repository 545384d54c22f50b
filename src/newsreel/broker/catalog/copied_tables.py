"""What a restore or a mount does to tables' records: they are copied whole, not made by specs."""

from collections.abc import Sequence

from msgspec.structs import replace

from newsreel.broker.catalog.journals import Catalog
from newsreel.broker.catalog.table_specs import Records, records_after
from newsreel.broker.context import Context
from newsreel.model.errors import InvalidSpecError
from newsreel.model.registers import RESET
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.table import TableRecord, tables_named
from newsreel.model.table_changes import from_specs, respecified

# A cluster that died may have given out versions that it never noted, which must not come again.
_UNNOTED_VERSIONS = 1000


class TableCopy:
    """Brings journals that share their label `table` in from `store`, which has `noted` for it."""

    def __init__(
        self,
        context: Context,
        store: str,
        specs: Sequence[JournalSpec],
        noted: TableRecord | None,
        *,
        mounting: bool,
    ) -> None:
        self._context = context
        self._store = store
        self._specs = specs
        self._noted = noted
        self._mounting = mounting
        self._tables = tables_named(specs[0])
        self._new_id = context.env.token_hex(12)

    async def apply(self, catalog: Catalog, changes: list[Change], *, dry_run: bool) -> None:
        context, records = self._context, self.records()
        for record in filter(None, (records or {}).values()):
            # Mounts of partitions that it has lost, or of an earlier table of its name.
            left = sorted(context.tables.members.get(record.name, set()) - set(record.partitions))
            changes = changes + [Change(name, None) for name in left if context.is_mounted(name)]
        if records is None and self._noted and (own := context.tables.get(self._noted.name)):
            changes = [_as_in(own, one) if own.id == self._noted.id else one for one in changes]
        if changes:
            await catalog.apply(changes, dry_run, decide=self._decide)
        # No spec may have had to change.
        for table in () if dry_run else self._tables:
            while (records := self.records()) and records[table] != context.tables.get(table):
                if not await catalog.tables.store(table, records[table]):
                    await context.catch_up()

    def records(self) -> Records | None:
        """None if the journals are to join the cluster's own table, as any that are applied."""
        if len(self._tables) == 1:
            return self._records_of(self._tables[0])
        if any(
            own.has_history for own in filter(None, map(self._context.tables.get, self._tables))
        ):
            return None
        # Only release 0.1.0 put a journal in several tables, which have no records until mended.
        return dict.fromkeys(self._tables)

    def _decide(self, context: Context, changes: Sequence[Change]) -> Records:
        records = self.records()
        return records_after(context, changes) if records is None else records

    def _records_of(self, table: str) -> Records | None:
        context, noted = self._context, self._noted
        if (error := context.tables.records.unreadable.get(table)) is not None:
            raise error.with_traceback(None)
        own, members = context.tables.get(table), context.tables.members.get(table, set())
        all_mounted = all(map(context.is_mounted, members))
        if noted is not None:
            copy = replace(noted, source=self._store)
            if self._mounting:
                # No row that needs the cut is stored before the next version is.
                copy = replace(copy, paused=False, next_cut=None)
            if own is not None and own.id == noted.id:
                is_behind = own.version < noted.version or (all_mounted and not self._mounting)
                return {table: copy if is_behind else own} if own.source else None
            is_written = any(context.record(name).number for name in members)
            is_remade = all_mounted and own is not None and own.source == self._store
            if is_remade or (members <= set(noted.partitions) and not is_written):
                return {table: copy}
        arrives = any(spec.name not in members for spec in self._specs)
        if arrives and own is not None and not own.is_stored_as_named:
            raise self._clash(table)
        if noted is not None and (noted.has_history or (arrives and not self._mounting)):
            raise self._clash(table)
        if own is not None and own.source and (own.has_history or not self._continues(own)):
            raise self._clash(table)
        if members and not (own and (own.source or (all_mounted and self._mounting))):
            return None
        try:
            return {table: self._from_specs(table, own if members else None)}
        except InvalidSpecError:
            if noted is not None:
                raise
            # Release 0.1.0 let them contradict each other.
            return {table: None}

    def _continues(self, own: TableRecord) -> bool:
        """Whether these journals may be more of a table that is mounted, or being restored."""
        members = self._context.tables.members.get(own.name, ())
        if all(map(self._context.is_mounted, members)):
            return self._mounting
        return not self._mounting and own.source == self._store

    def _from_specs(self, table: str, own: TableRecord | None) -> TableRecord:
        """Its partitions all had their rows before, so it has no cut however they arrive."""
        source = "" if self._mounting else self._store
        if own is None:
            return replace(from_specs(table, self._specs, self._new_id), source=source)
        if own.source and self._mounting:
            # With another cluster's journals, it is no longer the table that was mounted.
            members = sorted(self._context.tables.members[table])
            own = from_specs(table, [*map(self._context.require_spec, members)], self._new_id)
        specs = [spec for spec in self._specs if spec.name not in own.partitions]
        grown = respecified(own, specs, (), True) if specs else own
        return replace(grown, paused=False, next_cut=None, source=source)

    def _clash(self, table: str) -> InvalidSpecError:
        return InvalidSpecError(
            f"this cluster has another table {table!r}, which the one in {self._store} cannot be "
            "joined to. Delete one of them here, or use a cluster that has no such table.",
            field="labels",
        )


async def finish_restores(context: Context, catalog: Catalog) -> dict[str, TableRecord]:
    """Make the cluster's own of each copied table that is whole. Returns others' missing parts."""
    missing: dict[str, TableRecord] = {}
    for table in [name for name, row in context.tables.records.items() if row.value.source]:
        while (record := context.tables.get(table)) is not None and record.source:
            members = context.tables.members.get(table, set())
            if all(map(context.is_mounted, members)):
                break
            if absent := [name for name in record.partitions if name not in members]:
                missing |= dict.fromkeys(absent, record)
                break
            whole = replace(record, source="")
            if any(RESET in context.record(name).append_state.registers for name in members):
                version = record.version + _UNNOTED_VERSIONS
                whole = replace(whole, version=version, fence=version)
            if await catalog.tables.store(table, whole):
                await catalog.tables.resume(table)
            else:
                await context.catch_up()
    return missing


def _as_in(record: TableRecord, change: Change) -> Change:
    return replace(change, spec=change.spec and record.applied_to(change.spec))

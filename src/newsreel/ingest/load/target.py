"""The table that a run adds to: what it is like before, and what it must become for the files."""

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.tables import Table, table_named
from newsreel.formats.framing import content_type_of
from newsreel.formats.keys.label import agreed_key
from newsreel.ingest.load.following import check_columns_kept, former_names, table_now
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.report import IngestReport
from newsreel.ingest.types.plan import TargetTable
from newsreel.messages.inference import schema_of
from newsreel.model.errors import InvalidInputError, NotAllowedError
from newsreel.model.schema import Schema
from newsreel.model.spec import Flags
from newsreel.model.table import KEY_COLUMN, UUID_KEY, UUID_KEY_LABEL
from newsreel.tables.altering import extend
from newsreel.tables.making import ensure_table, table_specs


class Target:
    """`table` is as the files were matched with it, and None if it is yet to be made."""

    def __init__(
        self,
        client: BlockingJournalClient,
        options: IngestOptions,
        key: str | None,
        partitions: int | None,
        report: IngestReport,
    ) -> None:
        self._client = client
        self._name = report.table
        self._framing = options.framing
        self._partitions = partitions
        self._report = report
        # The columns that it lacks for the files, or has too narrow.
        self._wanted: Schema = {}
        self.table = table = table_named(client, self._name)
        if table is not None:
            self._check(table, key)
            key = agreed_key(table.key, key, table.schema or [table.key or ""])
        self.key = key
        self.layout = self._layout(table)

    def _check(self, table: Table, key: str | None) -> None:
        for journal in table.journals:
            if journal.spec.flags is Flags.O_RDONLY:
                raise NotAllowedError(
                    f"{journal.name} is read-only. Change its flags, or use another table."
                )
        if self._framing is not None and content_type_of(self._framing) != table.content_type:
            raise InvalidInputError(
                f"table {table.name!r} holds {table.content_type}, not {self._framing}. "
                "Leave --framing out, or use another table."
            )
        if self._partitions is not None and self._partitions < len(table.journals):
            self._report.warnings.append(
                f"{self._name} has {len(table.journals)} partitions, and keeps them."
            )
        if key is not None and table.key is None and len(table.journals) > 1:
            self._report.warnings.append(
                f"{self._name} records no key, so other writers will not partition by {key!r}. "
                f"To record it, add the label {KEY_COLUMN} with `newsreel journals edit`."
            )

    def _layout(self, table: Table | None) -> TargetTable:
        if table is None:
            return TargetTable(self._name, {}, content_type_of(self._framing or "jsonl"), UUID_KEY)
        schema = table.schema
        holds_bytes = (self._client.head(one.name).offset > one.first for one in table.journals)
        if schema is None and any(holds_bytes):
            schema = schema_of(self._client, table)
        uuid_key = table.journals[0].spec.label(UUID_KEY_LABEL, UUID_KEY)
        return TargetTable(
            self._name, schema or {}, table.content_type, uuid_key, table.key, former_names(table)
        )

    def want(self, schema: Schema) -> None:
        """Report what it takes for the table to hold such rows, and refuse what cannot be."""
        table, old, warn = self.table, self.layout.schema, self._report.warnings.append
        if schema and not old:
            # Refuses columns that the framing cannot carry.
            table_specs(self._name, schema, content_type=self.layout.content_type)
        if table and table.schema is None and schema:
            warn(f"{self._name} had no schema. It gets one, and then refuses other fields.")
        recorded = (table and table.schema) or {}
        self._wanted = {name: kind for name, kind in schema.items() if recorded.get(name) != kind}
        for name, kind in schema.items() if old else ():
            if name not in old:
                warn(f"{self._name} gains the column {name!r} ({kind}).")
            elif kind != old[name]:
                warn(f"the column {name!r} widens from {old[name]} to {kind}.")
        if table and self._wanted and self._report.dry_run:
            inner(self._client).call(extend, table, self._wanted, dry_run=True)

    def set_up(self, key: str | None) -> Table:
        """Make or extend the table. A new one gets the `key`."""
        partitions = self._partitions
        if self.table is None:
            return ensure_table(
                self._client,
                self._name,
                self._wanted,
                partitions=partitions,
                content_type=self._framing,
                key=key,
            )
        table = table_now(self._client, self.table)
        check_columns_kept(self.table, table)
        more = partitions if partitions and partitions > len(table.journals) else None
        table = inner(self._client).call(extend, table, self._wanted or None, more)
        check_columns_kept(self.table, table)
        return table

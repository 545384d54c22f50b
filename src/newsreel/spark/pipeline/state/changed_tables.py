"""Whether a query can go on from its last batch, after users have changed its tables."""

from collections.abc import Mapping

from pyspark.sql import SparkSession

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table
from newsreel.messages.inference import schema_of
from newsreel.model.labels import TABLE
from newsreel.model.table import Stamp, TableRecord
from newsreel.spark.changes import UNKNOWN, among, describe, is_remade, moved_names, records_of
from newsreel.spark.pipeline.planning.plan import PlannedQuery
from newsreel.spark.pipeline.planning.steps import used_columns


class ChangedTables:
    """A query's tables as they are now. `known` has their stamps as of its last batch.

    Each judgement is a cause with its remedies, other than a rebuild; or "".
    """

    def __init__(
        self,
        client: BlockingJournalClient,
        query: PlannedQuery,
        inputs: Mapping[str, str],
        known: Mapping[str, Stamp],
    ) -> None:
        self._client = client
        self._query = query
        self._known = known
        selectors = {**inputs, query.name: f"{TABLE}={query.name}"}
        found = ((name, client.journals(selector)) for name, selector in selectors.items())
        self._tables = {name: Table(name, some, selectors[name]) for name, some in found if some}

    @property
    def stamps(self) -> dict[str, Stamp]:
        records = (record for name in self._tables for record in self._records(name))
        return {record.name: (record.id, record.version) for record in records}

    def beyond_keeping(self) -> str:
        name, wanted = self._query.name, self._query.shape.latest_per
        for record in (
            record for source in self._query.streams for record in self._records(source)
        ):
            if is_remade(record, self._known.get(record.name, UNKNOWN)):
                return (
                    f"the table {record.name!r} was deleted and made again, so its rows cannot be "
                    f"added to those of {name!r}. Give the result another name"
                )
        for record in self._records(name):
            if moved := among(self._moved(record), wanted or ()):
                return f"{describe(record, moved)}, and the query groups by it. Change it back"
            groups = record.latest_per
            if (groups is None) != (wanted is None) or {*(groups or ())} != {*(wanted or ())}:
                return f"the label latest-per of {name!r} was changed. Change it back"
            if wanted is not None and record.key not in (None, *wanted):
                return (
                    f"{name!r} was given the key {record.key!r}, which the query does not group "
                    "by. Change it back"
                )
        return ""

    def unless_kept(self, spark: SparkSession) -> str:
        """A name that the query reads or writes must still mean the table or column that it did."""
        query = self._query
        keep = f"run with `--keep {query.name}` to keep its rows and go by today's columns"
        for record in self._records(query.name):
            if moved := among(self._moved(record), query.shape.schema):
                return (
                    f"{describe(record, moved)}, and the query writes it. Mend the query and {keep}"
                )
        for record in (record for name in query.statics for record in self._records(name)):
            if is_remade(record, self._known.get(record.name, UNKNOWN)):
                return (
                    f"the table {record.name!r} was deleted and made again, and the rows of "
                    f"{query.name!r} come from the earlier one. Run with `--keep {query.name}` to "
                    "keep those rows and read the new table for new input only"
                )
        inputs = [name for name in self._tables if name != query.name]
        if not any(self._moved(record) for name in inputs for record in self._records(name)):
            return ""
        schemas = {name: schema_of(self._client, self._tables[name]) for name in inputs}
        for name in inputs:
            for record in filter(self._moved, self._records(name)):
                schemas[name] = record.schema_at(self._known.get(record.name, UNKNOWN)[1]) or {}
        used = used_columns(spark, query.table, schemas)
        for name in inputs:
            for record in self._records(name):
                if moved := among(self._moved(record), used[name]):
                    return (
                        f"{describe(record, moved)}, and the query of {query.name!r} reads it. "
                        f"See that the query still fits and {keep}"
                    )
        return ""

    def _records(self, name: str) -> list[TableRecord]:
        return [*records_of(self._tables[name]).values()] if name in self._tables else []

    def _moved(self, record: TableRecord) -> dict[str, str]:
        stamp = self._known.get(record.name, UNKNOWN)
        return {} if is_remade(record, stamp) else moved_names(record, stamp[1])

"""Spark reads a whole table once for the life of a stream, so a change to one takes a restart."""

from collections.abc import Iterable, Mapping

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import select_table
from newsreel.model.errors import TableChangedError
from newsreel.spark.changes import stamps_of
from newsreel.spark.pipeline.planning.plan import PipelinePlan, PlannedQuery


def heads_of(client: BlockingJournalClient, selectors: Iterable[str]) -> dict[str, int]:
    names = [journal.name for each in selectors for journal in client.journals(each)]
    return {name: client.head(name).offset for name in names}


class Snapshot:
    """Where a query's tables end. Take it before the query loads those that it reads whole."""

    def __init__(
        self, client: BlockingJournalClient, plan: PipelinePlan, query: PlannedQuery
    ) -> None:
        self._client = client
        self._selectors = [plan.selectors[name] for name in query.statics]
        self.heads = heads_of(client, (plan.selectors[name] for name in query.streams))
        self._statics = self._state_of_statics()

    def check(self, ends: Mapping[str, int]) -> None:
        """Refuse a batch that would meet a table as it was before some of the batch's rows came.

        The same batch passes after a restart, however often the table changes.
        """
        newer = [name for name, end in ends.items() if end > self.heads.get(name, 0)]
        if newer and self._state_of_statics() != self._statics:
            raise TableChangedError(
                "a table that the query reads whole has changed. Try again.", journal=newer[0]
            )

    def is_reached_by(self, ends: Mapping[str, int]) -> bool:
        return all(ends.get(name, 0) >= head for name, head in self.heads.items())

    def _state_of_statics(self) -> object:
        stamps = [stamps_of(select_table(self._client, each)) for each in self._selectors]
        return heads_of(self._client, self._selectors), stamps

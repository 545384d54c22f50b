"""Whether a query may go on from its checkpoint: its state must mean what it did."""

import collections
import copy
from collections.abc import Mapping
from importlib.metadata import version

from pyspark.sql import DataFrame, SparkSession

from newsreel.client.blocking import BlockingJournalClient
from newsreel.model.labels import TABLE
from newsreel.spark.jvm.errors import plain_errors
from newsreel.spark.jvm.frames import empty_frame
from newsreel.spark.jvm.lineage import ORIGIN, Lineage, lineage_of
from newsreel.spark.jvm.sessions import meaningful_settings
from newsreel.spark.pipeline.definition.tables import blamed_on
from newsreel.spark.pipeline.planning.plan import PipelinePlan, digest
from newsreel.spark.pipeline.planning.steps import compose, input_columns
from newsreel.spark.pipeline.state.builds import Build
from newsreel.spark.schemas import is_of_record
from newsreel.spark.sink.commit_log import BATCH

# Registers of the table's commit log. A build of release 0.1.0 gains them when it next runs.
_CODE = "code"
_SETTINGS = "settings"
_FINGERPRINT = "fingerprint"
# Other releases may put the same query in other words, and so give it another fingerprint.
_RELEASES = "fingerprinted-by"
# Of all that says which rows reach the state, since some of that may change while the state stays.
_INTAKE = "intake"
_STATELESS = "stateless"


class Meaning:
    """What a build's query means, beyond its text."""

    def __init__(
        self, spark: SparkSession, client: BlockingJournalClient, plan: PipelinePlan, build: Build
    ) -> None:
        self._spark = spark
        self._client = client
        self._plan = plan
        self._build = build
        self._query = query = build.query
        self._settings = meaningful_settings(spark)
        with blamed_on(query.table.at("sql", "python")):
            self._code = query.table.transform.surroundings()
        table = query.table
        drops = sorted(each.check for each in table.drops)
        self._registers = {
            _INTAKE: digest(table.transform.essence(), self._code, drops, table.max_ahead),
            _CODE: digest(self._code),
            _SETTINGS: digest(self._settings),
            _RELEASES: digest(spark.version, version("newsreel")),
        }
        self._lineages: dict[str, Lineage | None] = {}

    def check(self, *, keep: bool) -> None:
        """Refuse a changed query without `keep`, and state that does not fit. Writes nothing."""
        build, name = self._build, self._query.name
        if BATCH not in (recorded := build.log.registers()):
            return
        change, now, then = self._change(recorded), self._fingerprint(), recorded.get(_FINGERPRINT)
        cause = change or (
            f"a column that the query of {name!r} reads or writes has changed, or a value that it "
            "takes from outside"
        )
        if now != (then or _STATELESS):
            if recorded.get(_RELEASES) == self._registers[_RELEASES]:
                raise build.refusal(
                    f"{cause}. The state in its checkpoint meant something else than the query "
                    "needs now, and cannot be kept. Change it back"
                )
            if change or (keep and build.has_moved_columns(self._spark)):
                raise build.refusal(
                    f"{cause}. The state in its checkpoint is from another release of newsreel or "
                    "Spark, so nothing shows that it still fits. Run it once as it was before you "
                    "make the change"
                )
        if change and not keep:
            raise build.refusal(
                f"{change}. Run with `--keep {name}` to keep those rows and use the new query on "
                "new input only"
            )

    def check_replay(self) -> None:
        """A batch that is done again must leave the state that its committed rows came from."""
        build, now = self._build, self._registers[_INTAKE]
        is_same = build.log.registers().get(_INTAKE, now) == now
        if is_same or self._fingerprint() == _STATELESS or not build.replays_last_batch():
            return
        build.record_caught_up(None)
        raise build.refusal(
            f"the last run of {self._query.name!r} ended before it had saved the state of its last "
            "batch, and the query, `expect` or `max_ahead` would now give that batch another. Run "
            "it once as it was before you make the change"
        )

    def record(self) -> None:
        """Call this once every table that starts afresh has, as their columns are part of it."""
        registers = self._registers | {_FINGERPRINT: self._fingerprint()}
        if not registers.items() <= self._build.log.registers().items():
            self._build.log.set_registers(registers)

    def _change(self, recorded: Mapping[str, str]) -> str:
        """What the user has changed; or ""."""
        name, since = self._query.name, "changed since its rows were written"
        changed = {part for part, now in self._registers.items() if recorded.get(part, now) != now}
        if self._build.has_new_query():
            return f"the query of {name!r} {since}"
        if _CODE in changed:
            return f"code that the function of {name!r} imports or uses has {since}"
        if _SETTINGS in changed:
            now = ", ".join(f"{key}={value}" for key, value in self._settings.items())
            return f"Spark's settings for {name!r} have {since}, and are now {now}"
        return ""

    def _fingerprint(self) -> str:
        """A digest of what the query's state means, by its tables' columns as they are now."""
        query, plan = self._query, self._plan
        inputs = {
            name: self._identities(plan.selectors[name], plan.shapes[name].schema)
            for name in (*query.streams, *query.statics)
        }
        if (key := digest(inputs)) not in self._lineages:
            self._lineages[key] = self._lineage(inputs)
        if (lineage := self._lineages[key]) is None:
            return _STATELESS
        code = (query.table.transform.essence(), self._code) if lineage.is_opaque else None
        # An aggregate's rows are state too: a group's stands until new input replaces it.
        columns = None
        if query.shape.latest_per is not None:
            columns = [*self._identities(f"{TABLE}={query.name}", query.shape.schema).values()]
        return digest(lineage.state, self._settings, code, columns)

    def _lineage(self, inputs: Mapping[str, Mapping[str, str]]) -> Lineage | None:
        def stand_in(name: str) -> DataFrame:
            columns = copy.deepcopy(
                input_columns(self._query.table, self._plan.shapes[name].schema)
            )
            for column in columns:
                identity = column.name if is_of_record(column) else inputs[name][column.name]
                column.metadata = {
                    **column.metadata,
                    ORIGIN: [self._plan.selectors[name], identity],
                }
            return empty_frame(self._spark, columns, is_stream=name in self._query.streams)

        with plain_errors():
            return lineage_of(compose(self._spark, self._query.table, inputs, stand_in))

    def _identities(self, selector: str, names: Mapping[str, object]) -> dict[str, str]:
        """For each name, a text that its column keeps when renamed, and that no other one has.

        A column that the run has yet to add gets the one that it will have.
        """
        record = next((one.table for one in self._client.journals(selector) if one.table), None)
        earlier, found = collections.Counter[str](), {}
        for column in record.columns if record else ():
            first = column.versions[0].name.casefold()
            if not column.dropped_at:
                found[column.name.casefold()] = f"{first} {earlier[first]}"
            earlier[first] += 1
        folded = {name: name.casefold() for name in names}
        return {name: found.get(each, f"{each} {earlier[each]}") for name, each in folded.items()}

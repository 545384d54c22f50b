"""Which columns and path partitions a query needs of each table.

A Python source learns neither safely. So a query is first optimised over stand-ins, and what is
then left directly above each of them shows all that it uses.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from newsreel.spark.jvm.catalyst import items
from newsreel.spark.jvm.errors import SPARK_FAILURES

_MARK = "newsreel.table"
_CATALYST = "org.apache.spark.sql.catalyst"
# Whether each says that its left side is at least its right, and whether at most.
_COMPARISONS = {
    **dict.fromkeys(("GreaterThan", "GreaterThanOrEqual"), (True, False)),
    **dict.fromkeys(("LessThan", "LessThanOrEqual"), (False, True)),
    "EqualTo": (True, True),
}
_CLOCKS = ("CurrentTimestamp", "Now", "CurrentDate")
# None of these gives an earlier time for a later one.
_SHIFTS = (
    *("DatetimeSub", "TimeAdd", "TimestampAddInterval", "DateAddInterval", "DateAdd", "DateSub"),
    *("Cast", "TruncTimestamp"),
)

# The least and the greatest value, either of which may be unknown.
Range = tuple[int | None, int | None]


def stand_in(spark: SparkSession, name: str, columns: StructType) -> DataFrame:
    """It has no rows, but the optimiser does not know that."""
    return spark.read.option(_MARK, name).schema(columns).format("json").load()


@dataclasses.dataclass
class Need:
    """`scans` has, for each scan of the table, the conditions on path columns that it applies.

    `limits` has, for each scan, the least and greatest values that it lets through of some columns.
    """

    spark: SparkSession
    spellings: dict[str, str]
    columns: set[str] = dataclasses.field(default_factory=set)
    scans: list[list[Any]] = dataclasses.field(default_factory=list)
    limits: list[dict[str, Range]] = dataclasses.field(default_factory=list)

    def range_of(self, column: str) -> Range:
        """Of a column of longs or timestamps, in any of the scans."""
        least, most = zip(*(each.get(column, (None, None)) for each in self.limits), strict=True)
        return None if None in least else min(least), None if None in most else max(most)

    def names(self, attributes: Any) -> list[str]:
        """As the table spells them. Spark keeps the case that the query wrote."""
        written = (attribute.name() for attribute in items(attributes))
        return [self.spellings.get(name.casefold(), name) for name in written]

    def choose(self, paths: Sequence[dict[str, str]]) -> list[bool]:
        if not all(self.scans):
            return [True] * len(paths)
        verdicts = [[self._passes(each, paths) for each in scan] for scan in self.scans]
        by_scan = (map(all, zip(*scan, strict=True)) for scan in verdicts)
        return list(map(any, zip(*by_scan, strict=True)))

    def _passes(self, condition: Any, paths: Sequence[dict[str, str]]) -> list[bool]:
        """Spark itself evaluates the condition, so that its casts and nulls are the query's."""
        attributes = condition.references().toList()
        keys = self.names(attributes)
        rows = [tuple(map(values.get, keys)) for values in paths]
        columns = [pa.array(column, pa.string()) for column in zip(*set(rows), strict=True)]
        if not columns:
            return []
        spark, jvm = self.spark, self.spark._jvm
        assert jvm is not None
        logical = getattr(jvm, f"{_CATALYST}.plans.logical")
        try:
            given = spark.createDataFrame(pa.table(columns, keys))._jdf.collectAsList()
            relation = logical.LocalRelation.fromExternalRows(
                attributes, jvm.PythonUtils.toSeq(given)
            )
            plan = logical.Filter(condition, relation)
            frame = jvm.org.apache.spark.sql.classic.Dataset.ofRows(spark._jsparkSession, plan)
            passed = set(map(tuple, DataFrame(frame, spark).collect()))
        except SPARK_FAILURES:
            return [True] * len(paths)  # The query meets the same error, if it meets that value.
        return [row in passed for row in rows]


def needs_of(
    frame: DataFrame, path_columns: dict[str, set[str]], limited: Collection[str] = ()
) -> dict[str, Need]:
    """By the names of the stand-ins that the query scans. It finds the limits of `limited`."""
    spark, execution = frame.sparkSession, frame._jdf.queryExecution()
    patterns = getattr(spark._jvm, f"{_CATALYST}.trees.TreePattern")
    # The clock will have moved when the query itself is optimised, perhaps to another day.
    timeless = not execution.analyzed().containsPattern(patterns.CURRENT_LIKE())
    has_limits = bool(limited) and _only_rises(execution.analyzed(), patterns.CURRENT_LIKE(), True)
    root = execution.optimizedPlan()
    needs: dict[str, Need] = {}
    for plan in (root, *items(root.subqueriesAll())):
        for name, columns, used, condition in _scans(plan, ()):
            need = needs.setdefault(name, Need(spark, {each.casefold(): each for each in columns}))
            need.columns.update(*map(need.names, used))
            conditions = []
            if timeless and condition is not None and condition.deterministic():
                conditions = [
                    each
                    for each in _conjuncts(condition)
                    if set() < set(need.names(each.references().toList())) <= path_columns[name]
                    and not each.containsPattern(patterns.PLAN_EXPRESSION())
                ]
            need.scans.append(conditions)
            is_limited = has_limits and condition is not None and condition.deterministic()
            need.limits.append(_limits(condition, limited, timeless) if is_limited else {})
    return needs


def _limits(condition: Any, columns: Collection[str], timeless: bool) -> dict[str, Range]:
    limits: dict[str, Range] = {}
    for each in _conjuncts(condition):
        if (sides := _COMPARISONS.get(each.nodeName())) is None:
            continue
        column, given = each.left(), each.right()
        if column.nodeName() == "Literal":
            column, given, sides = given, column, (sides[1], sides[0])
        if (column.nodeName(), given.nodeName()) != ("AttributeReference", "Literal"):
            continue
        if (name := column.name().casefold()) in columns and type(value := given.value()) is int:
            least, most = limits.get(name, (None, None))
            limits[name] = (value if sides[0] else least, value if sides[1] and timeless else most)
    return limits


def _only_rises(plan: Any, clock: Any, is_root: bool = False) -> bool:
    """Whether the plan uses the clock only to compare columns with times that rise as it does.

    The least time that such a query lets through now still holds when it runs.
    """

    def rises(time: Any) -> bool:
        if time.nodeName() in _CLOCKS:
            return True
        if time.nodeName() not in _SHIFTS or time.dataType().typeName() not in (
            "timestamp",
            "date",
        ):
            return False
        shifted = time.replacement() if time.nodeName() == "DatetimeSub" else time
        moving = [each for each in items(shifted.children()) if each.containsPattern(clock)]
        return len(moving) == 1 and rises(moving[0])

    def is_fit(test: Any) -> bool:
        if not test.containsPattern(clock):
            return True
        if test.nodeName() not in _COMPARISONS:
            return False
        sides = (test.left(), test.right())
        return any(map(rises, sides)) and any(s.nodeName() == "AttributeReference" for s in sides)

    if not plan.containsPattern(clock):
        return True
    if plan.nodeName() == "Filter":
        is_own_fit = all(map(is_fit, _conjuncts(plan.condition())))
    else:
        is_own_fit = (is_root and plan.subqueries().isEmpty()) or not any(
            e.containsPattern(clock) for e in items(plan.expressions())
        )
    return is_own_fit and all(_only_rises(child, clock) for child in items(plan.children()))


def _scans(node: Any, above: tuple[Any, ...]) -> Iterator[tuple[str, list[str], list[Any], Any]]:
    """Each stand-in's name, its columns, lists of those that are used, and the filter on it."""
    for child in items(node.children()):
        yield from _scans(child, (node, *above[:1]))
    if node.nodeName() != "LogicalRelation":
        return
    relation = node.relation()
    is_files = relation.getClass().getSimpleName() == "HadoopFsRelation"
    if not (is_files and relation.options().contains(_MARK)):
        return
    condition, used = None, []
    if above and above[0].nodeName() == "Filter":
        condition, used = above[0].condition(), [above[0].references().toList()]
        above = above[1:]
    is_narrowed = above and above[0].nodeName() == "Project"
    used.append(above[0].references().toList() if is_narrowed else node.output())
    columns = [attribute.name() for attribute in items(node.output())]
    yield relation.options().apply(_MARK), columns, used, condition


def _conjuncts(condition: Any) -> list[Any]:
    if condition.nodeName() != "And":
        return [condition]
    return [*_conjuncts(condition.left()), *_conjuncts(condition.right())]

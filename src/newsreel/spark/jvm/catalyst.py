"""Looking into Spark's plans, which live in the JVM."""

import re
from collections.abc import Iterator
from typing import Any

from pyspark.errors import ParseException
from pyspark.sql import SparkSession

# How a plan that is only parsed prints a name with no qualifier, as opposed to a call.
_BARE_NAME = re.compile(r"'(\w+)(?![\w.(])")


def items(sequence: Any) -> list[Any]:
    """Those of a Scala sequence."""
    return [sequence.apply(place) for place in range(sequence.size())]


def unaliased(expression: Any) -> Any:
    while expression.nodeName() == "Alias":
        expression = expression.child()
    return expression


def parse(spark: SparkSession, text: str) -> Any:
    return _parser(spark).parsePlan(text)


def is_query(spark: SparkSession, text: str) -> bool:
    """Whether the statement only gives rows. Spark runs any other as soon as it analyses it."""
    try:
        _parser(spark).parseQuery(text.rstrip().rstrip(";"))
    except ParseException:
        parse(spark, text)  # Wrong SQL is reported as such.
        return False
    return True


class ParsedStatement:
    """`kind` is the name of its plan's root, such as ShowTables."""

    def __init__(self, spark: SparkSession, text: str) -> None:
        self._spark = spark
        self._plan = parse(spark, text)
        self.kind: str = self._plan.nodeName()

    def names_in_subqueries(self) -> set[str]:
        """The bare column names in subqueries, also in those of the temporary views it reads."""
        views = self._spark._jsparkSession.sessionState().catalog()
        seen: set[str] = set()

        def subqueries(node: Any) -> Iterator[Any]:
            below = [*items(node.children()), *items(node.innerChildren())]
            if node.nodeName() == "UnresolvedRelation" and (name := node.tableName()) not in seen:
                seen.add(name)
                view = views.getRawTempView(name.strip("`"))
                if view.isDefined() and (text := view.get().tableMeta().viewText()).isDefined():
                    below.append(parse(self._spark, text.get()))
            yield from items(node.subqueries())
            for child in below:
                yield from subqueries(child)

        texts = (each.toString() for each in subqueries(self._plan))
        return {name for text in texts for name in _BARE_NAME.findall(text)}


def _parser(spark: SparkSession) -> Any:
    return spark._jsparkSession.sessionState().sqlParser()

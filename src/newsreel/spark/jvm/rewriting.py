"""Making Spark's logical plans and their expressions by hand."""

import itertools
from collections.abc import Iterable
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession


class Rewriter:
    """`sql`, `logical` and `expressions` are packages of Spark's."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        jvm: Any = spark._jvm
        self.jvm = jvm
        self.sql = self.jvm.org.apache.spark.sql
        self.logical = self.sql.catalyst.plans.logical
        self.expressions = self.sql.catalyst.expressions
        self._names = (f"newsreel_{number}" for number in itertools.count())

    def adding(self, plan: Any, column: Column) -> tuple[Any, Any]:
        added = self.frame(plan).select("*", column.alias(next(self._names)))
        plan = added._jdf.queryExecution().analyzed()
        return plan, plan.output().last()

    def named(self, expression: Any, id: Any = None) -> Any:
        alias, none = self.expressions.Alias, self.jvm.scala.Option.empty()
        id = id or self.expressions.NamedExpression.newExprId()
        return alias(expression, next(self._names), id, self.seq([]), none, self.seq([]))

    def column(self, expression: Any) -> Column:
        return Column(self.sql.classic.ExpressionUtils.column(expression))

    def expression(self, column: Column) -> Any:
        return self._spark._jsparkSession.expression(column._jc)

    def seq(self, values: Iterable[Any]) -> Any:
        return self.jvm.PythonUtils.toSeq(list(values))

    def over(self, node: Any, children: Iterable[Any]) -> Any:
        return node.withNewChildren(self.seq(children))

    def selected(self, plan: Any, columns: list[Any]) -> Any:
        return self.logical.Project(self.seq(columns), plan)

    def frame(self, plan: Any) -> DataFrame:
        session = self._spark._jsparkSession
        return DataFrame(self.sql.classic.Dataset.ofRows(session, plan), self._spark)

"""What a streaming query's state means: each step that keeps any, with all that feeds it.

It is read from the analysed plan, and has none of the names, ids and layout of the query's text.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from py4j.java_gateway import JavaObject
from pyspark.sql import DataFrame, SparkSession

from newsreel.spark.jvm.catalyst import items
from newsreel.spark.jvm.event_time import DEDUPLICATIONS, WATERMARK

# The key, in the metadata of an input's column, of texts that say its table and which column it is.
ORIGIN = "newsreel.origin"

_SAME_ROWS = {
    *("SubqueryAlias", "View", "ResolvedHint", "CTERelationDef", "CollectMetrics"),
    *("Repartition", "RepartitionByExpression", "RebalancePartitions"),
}
# Any step that this module does not know is taken to keep state.
_STATELESS = {
    *("Filter", "Generate", "Sample", "LateralJoin", "UpdateEventTimeWatermarkColumn"),
    *("MapInPandas", "MapInArrow", "FlatMapGroupsInPandas", "FlatMapGroupsInArrow"),
}
# Any other step is taken to use every column that it is given.
_NAME_THEIR_COLUMNS = {
    *("Filter", "Join", "LateralJoin", "Generate"),
    *("Sort", "Window", "GlobalLimit", "LocalLimit", "Offset"),
}
# Their value changes with the type of a number, as well as with the number.
_TYPED = {
    *("Murmur3Hash", "XxHash64", "BitwiseCount"),
    *("ShiftLeft", "ShiftRight", "ShiftRightUnsigned"),
}
_INTEGERS = ("tinyint", "smallint", "int", "bigint")
# These change no value, or differ each time that a query is analysed.
_IGNORED_FIELDS = ("resultId", "exprId", "qualifier", "hint", "nullable")

# For each id of an attribute or variable, the digest of its value.
_Scope: TypeAlias = Mapping[Any, str]


@dataclasses.dataclass(frozen=True)
class Lineage:
    """`state` is a digest of the state, and of which rows reach it and leave it.

    Spark leaves out of an aggregate or join what the result does not use, and orders the rest by
    it. So with those, `state` covers the result's columns too. `is_opaque` says that it also
    depends on what the plan does not show, such as the code of a Python function.
    """

    state: str
    is_opaque: bool


def lineage_of(frame: DataFrame) -> Lineage | None:
    """None if the query keeps no state."""
    tracer, plan = _Tracer(frame.sparkSession), frame._jdf.queryExecution().analyzed()
    result = tracer.plan(plan, {})
    if not tracer.stateful:
        return None
    is_keyed = {*tracer.stateful} <= {*DEDUPLICATIONS}
    if is_keyed and len(tracer.stateful) == 1:
        # Its state is the keys that it has let through, whichever rows they came from. With
        # several, a filter says which of them a key belongs to.
        tracer.counts_filters = False
        result = tracer.plan(plan, {})
    roots = [result.rows, *([] if is_keyed else result.columns)]
    used = tracer.reached_from(roots)
    stored = [[each for each in side if each[0] in used] for side in tracer.joined]
    return Lineage(_digest(roots, stored), not used.isdisjoint(tracer.opaque))


class _Relation(NamedTuple):
    """Digests of which rows a plan gives, and of each of its columns."""

    rows: str
    columns: list[str]


class _Tracer:
    def __init__(self, spark: SparkSession) -> None:
        self.stateful: list[str] = []
        self.counts_filters = True
        self.opaque: set[str] = set()
        # For each side of a join of streams, its columns in order, with their types.
        self.joined: list[list[tuple[str, str]]] = []
        self._parts: dict[str, tuple[str, ...]] = {}
        self._definitions: dict[int, _Relation] = {}
        jvm: Any = spark._jvm
        catalyst = jvm.org.apache.spark.sql.catalyst
        self._cast = catalyst.expressions.Cast
        self._kinds: dict[str, str] = {}
        self._bases = {
            "expression": catalyst.expressions.Expression._java_lang_class,
            "plan": catalyst.plans.logical.LogicalPlan._java_lang_class,
            "type": jvm.org.apache.spark.sql.types.DataType._java_lang_class,
            "sequence": jvm.scala.collection.Seq._java_lang_class,
            "option": jvm.scala.Option._java_lang_class,
            # Its pickle and its environment change from run to run.
            "code": jvm.org.apache.spark.api.python.PythonFunction._java_lang_class,
            "product": jvm.scala.Product._java_lang_class,
            "name": jvm.scala.Enumeration._java_lang_class.getClassLoader().loadClass(
                "scala.Enumeration$Value"
            ),
        }

    def reached_from(self, roots: Iterable[str]) -> set[str]:
        reached, waiting = set[str](), list(roots)
        while waiting:
            if (digest := waiting.pop()) not in reached:
                reached.add(digest)
                waiting += self._parts.get(digest, ())
        return reached

    def plan(self, plan: Any, outer: _Scope) -> _Relation:
        kind = plan.nodeName()
        if kind == "WithCTE":
            for definition in items(plan.cteDefs()):
                self._definitions[definition.id()] = self.plan(definition, outer)
            return self.plan(plan.plan(), outer)
        if kind == "CTERelationRef" and plan.cteId() in self._definitions:
            return self._definitions[plan.cteId()]
        children = items(plan.children())
        below = [self.plan(child, outer) for child in children]
        if not children:
            return self._leaf(kind, plan)
        if kind in _SAME_ROWS or (
            kind == "Filter" and plan.isStreaming() and not self.counts_filters
        ):
            return below[0]
        if kind == "Union":
            columns = zip(*(each.columns for each in below), strict=True)
            rows = self._node(kind, *(each.rows for each in below))
            return _Relation(rows, [self._node(kind, *each) for each in columns])
        if kind == "Join":
            below = self._sides(children, below)
        scope = dict(outer)
        for child, relation in zip(children, below, strict=True):
            scope.update(zip(map(_id, items(child.output())), relation.columns, strict=True))
        if kind == "Project":
            return _Relation(below[0].rows, self._all(plan.projectList(), scope))
        return self._step(kind, plan, below, scope)

    def _step(self, kind: str, plan: Any, below: list[_Relation], scope: _Scope) -> _Relation:
        """One that makes or leaves out rows."""
        rows = [each.rows for each in below]
        if kind == "Expand":
            copies = [self._all(each, scope) for each in items(plan.projections())]
            columns = [self._node(kind, *each) for each in zip(*copies, strict=True)]
            return _Relation(self._node(kind, *rows, str(len(copies))), columns)
        if kind == WATERMARK:  # Its delay may change.
            time = self._expression(plan.eventTime(), scope)
            return _Relation(self._node(kind, *rows, time), below[0].columns)
        if kind not in (*_STATELESS, "Join") and plan.isStreaming():
            self.stateful.append(kind)
        if kind == "Aggregate":
            keys = (self._typed(each, scope) for each in items(plan.groupingExpressions()))
            columns = self._all(plan.aggregateExpressions(), scope)
            groups = self._node(kind, *rows, *keys)
            # Of the state, in order. And a column of one aggregate is not that of another.
            whole = self._node(groups, *columns)
            return _Relation(whole, [self._node(groups, each) for each in columns])
        if kind in DEDUPLICATIONS:
            parts = [self._typed(each, scope) for each in items(plan.keys())]
        elif kind == "Sample":  # Unless it is given one, each analysis draws another seed.
            parts = [self._unknown(kind), str(plan.lowerBound()), str(plan.upperBound())]
        elif kind in _NAME_THEIR_COLUMNS:
            parts = self._fields(plan, scope)
        else:
            given = (each for child in items(plan.children()) for each in items(child.output()))
            parts = [*self._fields(plan, scope), *(self._typed(each, scope) for each in given)]
        step = self._node(kind, *rows, *parts)
        ids = enumerate(map(_id, items(plan.output())))
        return _Relation(step, [scope.get(id) or self._new(step, plan, n, scope) for n, id in ids])

    def _new(self, step: str, plan: Any, place: int, scope: _Scope) -> str:
        """A column that a step adds, whose place must not depend on those that it passes on."""
        return self._node(step, str(sum(_id(e) not in scope for e in items(plan.output())[:place])))

    def _leaf(self, kind: str, plan: Any) -> _Relation:
        attributes = items(plan.output())
        if attributes and all(each.metadata().contains(ORIGIN) for each in attributes):
            origins = [each.metadata().getStringArray(ORIGIN) for each in attributes]
            return _Relation(self._node(origins[0][0]), [self._node(*each) for each in origins])
        rows = self._node(kind) if kind == "OneRowRelation" else self._unknown(kind)
        return _Relation(rows, [self._node(rows, each.name()) for each in attributes])

    def _sides(self, children: list[Any], below: list[_Relation]) -> list[_Relation]:
        """A table may be on both."""
        sides = [
            _Relation(each.rows, [self._node(side, column) for column in each.columns])
            for side, each in zip(("left", "right"), below, strict=True)
        ]
        if all(child.isStreaming() for child in children):
            self.stateful.append("Join")
            for child, side in zip(children, sides, strict=True):
                types = map(_type, items(child.output()))
                self.joined.append(list(zip(side.columns, types, strict=True)))
        return sides

    def _all(self, expressions: Any, scope: _Scope) -> list[str]:
        return [self._expression(each, scope) for each in items(expressions)]

    def _typed(self, expression: Any, scope: _Scope) -> str:
        return self._node(self._expression(expression, scope), _type(expression))

    def _expression(self, expression: Any, scope: _Scope) -> str:
        match kind := expression.getClass().getSimpleName():
            case "AttributeReference" | "NamedLambdaVariable":
                return scope.get(_id(expression)) or self._node("a new column")
            case "Alias":
                return self._expression(expression.child(), scope)
            case "Literal" if expression.dataType().typeName() == "object":
                return self._unknown(kind)
            case "Literal":
                return self._node(kind, _type(expression), expression.sql())
            case "Cast" if self._keeps_value(expression):
                return self._expression(expression.child(), scope)
            case "Cast" if _type(expression) == "string":
                is_integer = _type(child := expression.child()) in _INTEGERS
                parts = [self._expression(child, scope), "" if is_integer else _type(child)]
            case "AggregateExpression":
                parts = [*self._fields(expression, scope), _type(expression)]
            case "GetStructField":
                parts = [*self._all(expression.children(), scope), expression.extractFieldName()]
            case "GetArrayStructFields":
                parts = [*self._all(expression.children(), scope), expression.field().name()]
            case "Exists":
                parts = [self.plan(expression.plan(), scope).rows]
            case "In":  # Python gives the members of a set in any order.
                value, *members = self._all(expression.children(), scope)
                parts = [value, *sorted(members)]
            case "LambdaFunction":
                names = enumerate(map(_id, items(expression.arguments())))
                depth = sum(each.startswith("variable") for each in scope.values())
                bound = {id: f"variable {depth + place}" for place, id in names}
                parts = [self._expression(expression.function(), {**scope, **bound})]
            case "With":
                common = items(expression.defs())
                shared = {(kind, e.id().id()): self._expression(e.child(), scope) for e in common}
                return self._expression(expression.child(), {**scope, **shared})
            case "CommonExpressionRef":
                return scope["With", expression.id().id()]
            case _ if kind in _TYPED:
                parts = [self._typed(each, scope) for each in items(expression.children())]
            case _ if not expression.deterministic() and "seed" in _names(expression).casefold():
                return self._unknown(kind)
            case _:
                parts = self._fields(expression, scope)
        return self._node(kind, *parts)

    def _keeps_value(self, cast: Any) -> bool:
        """Such casts come and go as an input's columns are widened."""
        source, target = cast.child().dataType(), cast.dataType()
        names = source.catalogString(), target.catalogString()
        if names[0] == names[1]:
            return True
        if not all(name.startswith((*_INTEGERS, "float", "double", "decimal")) for name in names):
            return False
        if {*names} <= {*_INTEGERS} and cast.evalMode().toString() == "ANSI":
            return True
        is_written = cast.getTagValue(self._cast.USER_SPECIFIED_CAST()).isDefined()
        return not is_written and bool(self._cast.canUpCast(source, target))

    def _fields(self, node: Any, scope: _Scope) -> list[str]:
        """One that is empty or false is left out, as a later Spark's new fields usually are."""
        names = [node.productElementName(place) for place in range(node.productArity())]
        # Spark runs a function such as nullif as its replacement.
        ignored = {*names} - {"replacement"} if "replacement" in names else _IGNORED_FIELDS
        below = items(node.children()) if self._kind(node) == "plan" else []
        fields = []
        for place, name in enumerate(names):
            if name not in ignored and not _is_among(field := node.productElement(place), below):
                value = self._value(field, scope)
                fields += [self._node(name, value)] if value else []
        return fields

    def _value(self, value: Any, scope: _Scope) -> str:
        if not isinstance(value, JavaObject):
            return "" if value is None or value is False else ascii(value)
        match self._kind(value):
            case "expression":
                return self._expression(value, scope)
            case "plan":
                rows, columns = self.plan(value, scope)
                return self._node(rows, *columns)
            case "type":
                return str(value.catalogString())
            case "sequence":
                values = [self._value(each, scope) for each in items(value)]
                return self._node("sequence", *values) if values else ""
            case "option":
                return "" if value.isEmpty() else self._node(self._value(value.get(), scope))
            case "product":
                return self._node(value.productPrefix(), *self._fields(value, scope))
            case "name":
                return str(value.toString())
        return self._unknown("an object")

    def _kind(self, value: Any) -> str:
        if (name := value.getClass().getName()) not in self._kinds:
            found = (kind for kind, base in self._bases.items() if base.isInstance(value))
            self._kinds[name] = next(found, "")
        return self._kinds[name]

    def _unknown(self, kind: str) -> str:
        self.opaque.add(digest := self._node("unknown", kind))
        return digest

    def _node(self, *parts: str) -> str:
        self._parts[digest := _digest(*parts)] = parts
        return digest


def _names(node: Any) -> str:
    return str(node.productElementNames().mkString(" "))


def _is_among(value: Any, nodes: list[Any]) -> bool:
    return isinstance(value, JavaObject) and any(value.equals(each) for each in nodes)


def _id(attribute: Any) -> int:
    return int(attribute.exprId().id())


def _type(expression: Any) -> str:
    return str(expression.dataType().catalogString())


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]

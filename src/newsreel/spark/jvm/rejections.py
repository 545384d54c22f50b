"""Which rows a streaming query rejects, so that a gate can leave them out of its watermark.

Filters go as low in the plan as they can. One that stays above a step that keeps state is carried
down beside the plan, as a check.
"""

from typing import Any, NamedTuple

from pyspark.sql import Column
from pyspark.sql import functions as f

from newsreel.spark.jvm import event_time
from newsreel.spark.jvm.catalyst import items
from newsreel.spark.jvm.event_time import SESSION, is_marked
from newsreel.spark.jvm.rewriting import Rewriter

_PUSHING_DOWN = ("ReorderJoin", "EliminateOuterJoin", "PushDownPredicates")
_MAX_ROUNDS = 100
_ANTI = "LEFT ANTI"


class Check(NamedTuple):
    """A condition that a row must meet further on. One with no name is the query's own filter.

    That of a join must hold with some row of the plan `whole`; or with none, if it `is_anti`.
    """

    name: str | None
    condition: Any
    whole: Any = None
    is_anti: bool = False


def simplified(plans: Rewriter, plan: Any) -> Any:
    """With filters as low, and columns as few, as Spark's optimiser will have them."""
    analysis, optimizer = plans.sql.catalyst.analysis, plans.sql.catalyst.optimizer
    flags = optimizer.InlineCTE._java_lang_class.getConstructors()[0].getParameterCount()
    plan = optimizer.InlineCTE(True, *[False] * (flags - 1)).apply(plan)
    plan = analysis.EliminateView.apply(analysis.EliminateSubqueryAliases.apply(plan))
    plan = _with_timeless_rows(plans, plan)
    for rules in (_PUSHING_DOWN, ("ColumnPruning",)):
        for _ in range(_MAX_ROUNDS):
            before = plan
            for rule in rules:
                plan = getattr(optimizer, rule).apply(plan)
            if plan.fastEquals(before):
                break
    return plan


def _with_timeless_rows(plans: Rewriter, node: Any) -> Any:
    """A window comes with a filter of null times, which must get to the gate instead."""
    if not node.isStreaming() or node.children().isEmpty():
        return node
    node = plans.over(node, (_with_timeless_rows(plans, each) for each in items(node.children())))
    is_filter = node.nodeName() == "Filter"
    maker = node.child() if is_filter else node
    window = event_time.new_window(maker)
    if window is None:
        return node
    # It is below a tumbling window, and above any other.
    is_tumbling = maker.nodeName() == "Project" and not is_marked(window, SESSION)
    if is_filter == is_tumbling:
        return node
    found = node.child() if is_tumbling else node
    used = event_time.event_times(found.references().toList())
    time = next(filter(maker.child().outputSet().contains, used))
    if event_time.is_null_filled(maker.child(), time):
        return node
    either = plans.expressions.Or(found.condition(), plans.expressions.IsNull(time))
    loosened = plans.logical.Filter(either, found.child())
    return plans.over(node, [loosened]) if is_tumbling else loosened


def checks_below(plans: Rewriter, node: Any, place: int, checks: list[Check]) -> list[Check]:
    kind = node.nodeName()
    if kind == "Filter":
        conjuncts = items(_helper(plans).splitConjunctivePredicates(node.condition()))
        return [*checks, *(Check(None, each) for each in conjuncts if _is_past_state(node))]
    if (whole := _whole_side(node)) is not None and _is_past_state(node):
        return [*checks, Check(None, node.condition().get(), whole, node.joinType().sql() == _ANTI)]
    if kind in ("Project", "Aggregate") and checks:
        aliases = _helper(plans).getAliasMap(node)
        # Spark replaces no alias inside a subquery.
        is_correlated = plans.expressions.SubqueryExpression.hasCorrelatedSubquery
        checks = [
            each._replace(condition=_helper(plans).replaceAlias(each.condition, aliases))
            for each in checks
            if not is_correlated(each.condition)
            or each.condition.references().subsetOf(node.inputSet())
        ]
        # Below its aggregate, the column of a session spans only one row.
        return [
            check
            for check in checks
            if not any(is_marked(c, SESSION) for c in items(check.condition.references().toList()))
        ]
    if kind == "Join" and event_time.is_stateful(node):
        return checks if place in event_time.kept_sides(node) else []
    # A union's columns pass for those of its first branch, and a limit counts every row.
    return [] if kind in ("Union", "GlobalLimit") else checks


def failures(plans: Rewriter, checks: list[Check], plan: Any) -> list[tuple[str | None, Column]]:
    """Whether a row of `plan` fails it, for each check that such a row can settle."""
    conditions = ((each.name, _on_one_row(plans, each, plan)) for each in checks)
    return [(name, _is_false(plans, each)) for name, each in conditions if each is not None]


def _on_one_row(plans: Rewriter, check: Check, plan: Any) -> Any | None:
    """The check as a condition on a row of `plan`; None if that row cannot settle it."""
    condition, expressions = check.condition, plans.expressions
    used = items(condition.references().toList())
    if check.whole is not None:
        used = [each for each in used if not check.whole.outputSet().contains(each)]
    if not condition.deterministic() or not all(map(plan.outputSet().contains, used)):
        return None
    if check.whole is None:
        return condition
    if condition.containsPattern(plans.sql.catalyst.trees.TreePattern.PYTHON_UDF()):
        return None  # Spark runs none in the condition of a subquery.
    outer = (plans.named(expressions.OuterReference(each), each.exprId()) for each in used)
    condition = _helper(plans).replaceAlias(condition, _helper(plans).getAliasMap(plans.seq(outer)))
    id, none = expressions.NamedExpression.newExprId(), plans.jvm.scala.Option.empty()
    matches = plans.logical.Filter(condition, check.whole)
    exists = expressions.Exists(matches, plans.seq(used), id, plans.seq([]), none)
    return expressions.Not(exists) if check.is_anti else exists


def _is_false(plans: Rewriter, condition: Any) -> Column:
    """An error is left to the step whose condition it is, which the row may never reach."""
    is_true = plans.expressions.EqualNullSafe(condition, plans.expression(f.lit(True)))
    return plans.column(plans.expressions.TryEval(is_true)).eqNullSafe(False)


def _whole_side(node: Any) -> Any | None:
    """The plan of a whole table, if the node is a join that rejects rows by their matches there."""
    if node.nodeName() != "Join" or node.condition().isEmpty():
        return None
    if node.joinType().sql() not in ("INNER", "CROSS", "LEFT SEMI", _ANTI):
        return None
    return next((side for side in items(node.children()) if not side.isStreaming()), None)


def _is_past_state(node: Any) -> bool:
    return any(map(event_time.is_stateful, event_time.streaming_nodes(node)))


def _helper(plans: Rewriter) -> Any:
    """Any rule that has Spark's PredicateHelper will do."""
    return getattr(getattr(plans.sql.catalyst.optimizer, "CombineFilters$"), "MODULE$")

"""Keeping columns out of `*`.

Spark has hidden columns for its own sources, but neither for Python's nor through a view. So each
star that stands for a table's columns gets an EXCEPT, in the statement's text.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pyspark.sql import SparkSession

from newsreel.model.errors import InvalidInputError
from newsreel.spark.jvm.catalyst import items, parse

_SELECTS = ("Project", "Aggregate")
_RELATION = "UnresolvedRelation"
_EXCEPTING = "UnresolvedStarExceptOrReplace"


def hiding(spark: SparkSession, text: str, hidden: Mapping[str, Sequence[str]]) -> str:
    """`hidden` has the columns of each table, by its name in lower case."""
    for place, addition in sorted(set(_additions(parse(spark, text), text, hidden)), reverse=True):
        text = text[:place] + addition + text[place:]
    return text


def _additions(
    node: Any, text: str, hidden: Mapping[str, Sequence[str]]
) -> Iterator[tuple[int, str]]:
    kind = node.nodeName()
    if kind == "UnresolvedWith":
        for definition in items(node.innerChildren()):
            yield from _additions(definition, text, hidden)
            name = definition.alias().casefold()
            hidden = {table: columns for table, columns in hidden.items() if table != name}
    else:
        for inner in items(node.innerChildren()):
            yield from _additions(inner, text, hidden)
    for child in items(node.children()):
        yield from _additions(child, text, hidden)
    for star in _stars(items(node.expressions())):
        # Some steps of a pipe, such as EXTEND, have a star that nobody wrote.
        if star.target().isDefined() or text[star.origin().startIndex().get()] == "*":
            yield from _exception(star, items(node.children()), hidden)
    if kind == "Pivot" or (kind == "Join" and "Natural" in node.joinType().toString()):
        for alias, columns in _sources(node, hidden, is_merging=False):
            raise InvalidInputError(
                f"a NATURAL JOIN or a PIVOT of {alias!r} would go by {columns[0]} too, since the "
                "query names it. Select the columns for it in a subquery."
            )


def _exception(
    star: Any, inputs: list[Any], hidden: Mapping[str, Sequence[str]]
) -> Iterator[tuple[int, str]]:
    target = items(star.target().get()) if star.target().isDefined() else None
    names = ", ".join(
        f"`{alias.replace('`', '``')}`.{column}"
        for node in inputs
        for alias, columns in _sources(node, hidden, is_merging=target is None)
        if target is None or [part.casefold() for part in target] == [alias.casefold()]
        for column in columns
        if column not in _excepted(star)
    )
    if names:
        last = star.origin().stopIndex().get()
        is_excepting = star.nodeName() == _EXCEPTING
        yield (last, f", {names}") if is_excepting else (last + 1, f" EXCEPT ({names})")


def _stars(expressions: list[Any]) -> Iterator[Any]:
    for each in expressions:
        if each.nodeName() in ("UnresolvedStar", _EXCEPTING):
            yield each
        yield from _stars(items(each.children()))


def _excepted(star: Any) -> list[str]:
    named = items(star.excepts()) if star.nodeName() == _EXCEPTING else []
    return [name.last().casefold() for name in named]


def _sources(
    node: Any, hidden: Mapping[str, Sequence[str]], alias: str | None = None, *, is_merging: bool
) -> Iterator[tuple[str, Sequence[str]]]:
    """The tables whose own columns come out of `node`, each by the name that it has there.

    If it `is_merging`, a column that a join is USING is the join's, and no longer a table's.
    """
    kind = node.nodeName()
    if kind == _RELATION:
        name = node.multipartIdentifier().mkString(".")
        if columns := hidden.get(name.casefold()):
            yield alias or name, columns
    elif kind == "SubqueryAlias":
        yield from _sources(node.child(), hidden, alias or node.alias(), is_merging=is_merging)
    elif kind not in (*_SELECTS, "Union", "Except", "Intersect", "UnresolvedWith"):
        children = items(node.children())
        join = node.joinType().toString() if kind == "Join" else ""
        is_semi = "LeftSemi" in join or "LeftAnti" in join
        if is_merging and join.startswith("UsingJoin"):
            merged = {name.casefold() for name in items(node.joinType().usingColumns())}
            hidden = {name: [c for c in own if c not in merged] for name, own in hidden.items()}
        for child in children[:1] if is_semi else children:
            yield from _sources(child, hidden, alias, is_merging=is_merging)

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
    for place, addition in sorted(set(_additions(parse(spark, text), hidden)), reverse=True):
        text = text[:place] + addition + text[place:]
    return text


def _additions(node: Any, hidden: Mapping[str, Sequence[str]]) -> Iterator[tuple[int, str]]:
    kind = node.nodeName()
    if kind == "UnresolvedWith":
        for definition in items(node.innerChildren()):
            yield from _additions(definition, hidden)
            name = definition.alias().casefold()
            hidden = {table: columns for table, columns in hidden.items() if table != name}
    else:
        for inner in items(node.innerChildren()):
            yield from _additions(inner, hidden)
    for child in items(node.children()):
        yield from _additions(child, hidden)
    if kind in _SELECTS:
        yield from _exceptions(node, list(_sources(node.child(), hidden)))
    elif kind == "Pivot" or (kind == "Join" and "Natural" in node.joinType().toString()):
        for alias, columns in _sources(node, hidden):
            raise InvalidInputError(
                f"a NATURAL JOIN or a PIVOT of {alias!r} would go by {columns[0]} too, since the "
                "query names it. Select the columns for it in a subquery."
            )


def _exceptions(select: Any, sources: list[tuple[str, Sequence[str]]]) -> Iterator[tuple[int, str]]:
    for star in _stars(items(select.expressions())) if sources else ():
        target = items(star.target().get()) if star.target().isDefined() else None
        names = ", ".join(
            f"`{alias.replace('`', '``')}`.{column}"
            for alias, columns in sources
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
    node: Any, hidden: Mapping[str, Sequence[str]], alias: str | None = None
) -> Iterator[tuple[str, Sequence[str]]]:
    """The tables whose own columns come out of `node`, each by the name that it has there."""
    kind = node.nodeName()
    if kind == _RELATION:
        name = node.multipartIdentifier().mkString(".")
        if columns := hidden.get(name.casefold()):
            yield alias or name, columns
    elif kind == "SubqueryAlias":
        yield from _sources(node.child(), hidden, alias or node.alias())
    elif kind not in (*_SELECTS, "Union", "Except", "Intersect", "UnresolvedWith"):
        children = items(node.children())
        is_semi = kind == "Join" and any(
            word in node.joinType().toString() for word in ("LeftSemi", "LeftAnti")
        )
        for child in children[:1] if is_semi else children:
            yield from _sources(child, hidden, alias)

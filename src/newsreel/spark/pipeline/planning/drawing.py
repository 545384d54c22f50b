"""A pipeline's graph as text: each query hangs under the tables whose new rows it handles."""

from collections.abc import Collection, Iterator

from newsreel.spark.pipeline.planning.plan import PipelinePlan, PlannedQuery


def draw(plan: PipelinePlan, replaced: Collection[str]) -> Iterator[tuple[str, str]]:
    """The branch and the remarks of each line. `replaced` tables would lose their rows."""
    files = {table.name: "files " + ", ".join(table.files) for table in plan.files}
    computed = {query.name for query in plan.queries}
    read = [name for query in plan.queries for name in (*query.streams, *query.statics)]
    tables = (query.table for query in plan.queries if plan.uses_letters(query))
    letters = dict.fromkeys(table.letters for table in tables)
    computed |= set(letters)
    drawn: set[str] = set()

    def below(name: str, indent: str) -> Iterator[tuple[str, str]]:
        readers = [query for query in plan.queries if name in query.streams]
        for query in readers:
            branch, inner = ("└─ ", "   ") if query is readers[-1] else ("├─ ", "│  ")
            if query.name in drawn:
                yield indent + branch + query.name, "as above"
                continue
            drawn.add(query.name)
            yield indent + branch + query.name, "; ".join(_remarks(query, replaced))
            yield from below(query.name, indent + inner)

    for name in dict.fromkeys([*files, *(name for name in read if name not in computed), *letters]):
        selector = plan.selectors[name]
        other = "" if selector == f"table={name}" else f"selector {selector}"
        yield name, "dead letters" if name in letters else files.get(name, other)
        yield from below(name, "")


def _remarks(query: PlannedQuery, replaced: Collection[str]) -> Iterator[str]:
    if query.statics:
        yield f"with all of {', '.join(query.statics)}"
    if (key := query.shape.latest_per) is not None:
        yield f"latest per {', '.join(key)}" if key else "one row"
    if query.table.dead_letters:
        yield f"dead letters to {query.table.dead_letters}"
    if query.name in replaced:
        yield "to be rebuilt"

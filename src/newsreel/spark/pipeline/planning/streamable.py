"""Whether a query can run incrementally and, for an aggregate, which columns are its key."""

import re

from pyspark.sql import DataFrame

from newsreel.model.errors import InvalidInputError
from newsreel.spark.jvm import incremental

_STEPS = {
    "Filter": "HAVING or WHERE",
    "Sort": "ORDER BY",
    "Deduplicate": "deduplication",
    "DeduplicateWithinWatermark": "deduplication",
}
_CONDITION = re.compile(r"^\[[A-Z_.]+\] (Invalid streaming output mode: \w+\. )?")
_LATER = "Leave that step out here, and take it when you query the table with `newsreel sql`."
_FINAL = "give the table a `watermark:` and `emit: final`"
# By words of Spark's reason.
_REMEDIES = {
    "session window": f"For sessions, {_FINAL}.",
    "aggregations without watermark": (
        "`emit: final` needs a `watermark:`, and a GROUP BY with a window of that column."
    ),
    "without a watermark": (
        "Give both tables a `watermark:`, and bound their times in the join, as in "
        "`AND b.time BETWEEN a.time AND a.time + INTERVAL 1 HOUR`."
    ),
    "only in Append output mode": "Make the join one table, and the aggregate another.",
    "and a static Data": "Keep the unmatched rows only of the table in `from`.",
    "Distinct aggregations": "For an exact count, `deduplicate:` in a table before this one.",
    "NON_TIME_WINDOW": f"For the first row of each key, use `deduplicate:`. Otherwise: {_LATER}",
    "global watermark": f"For several aggregates in a row, {_FINAL}.",
    "STREAMING_QUERY": "Write the subquery as a join.",
}


def aggregate_key(frame: DataFrame, *, final: bool) -> list[str] | None:
    """The columns by which later rows of a streaming query replace earlier ones, if they do.

    With `final` none do, because an aggregate gives each group once the watermark has passed it.
    """
    groups = None if final else _groups(frame)
    if (reason := incremental.why_unsupported(frame, output_mode(groups))) is not None:
        raise not_incremental(reason)
    if incremental.joins_streams_without_key(frame):
        raise InvalidInputError(
            "the query cannot run incrementally: a join of two tables in `from` needs a key. "
            "Add a condition such as a.id = b.id, or take one of them out of `from`."
        )
    if groups is None:
        return None
    if not all(groups):
        raise InvalidInputError(
            "the query groups by something that it does not select, so its rows have no key. "
            "Select every expression of the GROUP BY, and use no ROLLUP or CUBE."
        )
    return [frame.columns[place] for place in sorted({min(places) for places in groups})]


def output_mode(key: object | None) -> str:
    return "append" if key is None else "update"


def not_incremental(reason: str) -> InvalidInputError:
    remedy = next((remedy for words, remedy in _REMEDIES.items() if words in reason), _LATER)
    reason = _CONDITION.sub("", reason.partition("\n")[0].partition(";")[0]).rstrip(".")
    return InvalidInputError(f"the query cannot run incrementally: {reason}. {remedy}")


def _groups(frame: DataFrame) -> incremental.Groups | None:
    try:
        return incremental.groups_of(frame)
    except incremental.StepAfterAggregateError as error:
        step = _STEPS.get(error.kind, error.kind.removeprefix("Local"))
        raise InvalidInputError(
            f"the query cannot run incrementally: its aggregate is followed by {step}, whose rows "
            f"new input could make wrong. {_LATER} If it groups by a time window, you can instead "
            f"{_FINAL}."
        ) from None

"""The dead letters of the rows that a batch's gates took out."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from newsreel.spark.jvm.gates import AHEAD, BROKEN, LATE
from newsreel.spark.pipeline import dead_letters

_ROW = "row"
_FACTS = ("cause", "time", "clock", "broken")


def once_each(gates: list[DataFrame]) -> DataFrame:
    """One row for each record, however many windows, matches or scans it was taken out of.

    Tables differ in their columns, so each has a column of its own for its rows.
    """
    frames: list[DataFrame] = []
    for gate in gates:
        for name in gate.select("records.*").columns:
            record = gate["records"][name]
            place = (record[field].alias(field) for field in ("journal", "offset", "part"))
            row = record["row"].alias(f"{_ROW}{len(frames)}")
            frames.append(gate.where(record.isNotNull()).select(*place, *_FACTS, row))
    union = functools.reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), frames)
    return union.dropDuplicates(["journal", "offset", "part"])


@dataclasses.dataclass(frozen=True)
class Reasons:
    """Why the rows of one batch of `table` were taken out. Times are in microseconds."""

    table: str
    watermark: int

    def letters(
        self, batch: Any, causes: collections.Counter[str], broken: collections.Counter[str]
    ) -> Iterator[Any]:
        """Batches of letters for a batch of `once_each`, which is counted on the way."""
        for name in batch.schema.names:
            if not name.startswith(_ROW):
                continue
            some = batch.filter(pc.is_valid(batch[name]))
            facts = some.select(["journal", "offset", *_FACTS]).to_pylist()
            for fact in facts:
                fact["broken"] = [*filter(None, fact["broken"])]
                causes[fact["cause"]] += 1
                broken.update(fact["broken"])
            reasons = (self._reason(*map(each.get, _FACTS)) for each in facts)
            places = ((each["journal"], each["offset"]) for each in facts)
            rows = type(batch).from_struct_array(some[name])
            yield from dead_letters.letters_of_rows(self.table, rows, reasons, places)

    def _reason(self, cause: str, time: int, clock: int, broken: list[str]) -> str:
        if cause == BROKEN:
            return dead_letters.breaking(broken)
        if cause == LATE:
            return f"too late: its time, {spelled(time)}, is not after the watermark, {self._mark}"
        if cause == AHEAD:
            return (
                f"too far in the future: its time, {spelled(time)}, is more than `max_ahead` "
                f"after it was written, {spelled(clock)}"
            )
        return "no time: the column of its watermark is null"

    @functools.cached_property
    def _mark(self) -> str:
        return spelled(self.watermark)


def spelled(microseconds: int) -> str:
    """Unlike Python's own times, numpy's go beyond the year 9999."""
    return f"{np.datetime64(microseconds, 'us')}".rstrip("0").rstrip(".") + "Z"

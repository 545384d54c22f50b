"""Printing a query's rows, or its failure, for the command and its shell."""

import enum
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from newsreel.cli.common.output import print_table

if TYPE_CHECKING:
    from newsreel.spark.sql.results import QueryResult

# Aligning columns takes all their rows, so a longer result is printed as several tables.
_PAGE_ROWS = 10_000


class ResultFormat(enum.StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSONL = "jsonl"


def print_result(result: "QueryResult", batches: Iterable[Any], output: ResultFormat) -> None:
    if not result.names:
        return
    if output is ResultFormat.TABLE:
        _print_pages(result, batches)
        return
    is_csv = output is ResultFormat.CSV
    for lines in result.csv(batches) if is_csv else map(result.json_lines, batches):
        sys.stdout.buffer.write(lines)
        sys.stdout.buffer.flush()


def _print_pages(result: "QueryResult", batches: Iterable[Any]) -> None:
    def rows() -> Iterator[tuple[str, ...]]:
        for batch in batches:
            texts = (text.fill_null("NULL").to_pylist() for text in result.texts(batch))
            yield from zip(*texts, strict=True)

    remaining = rows()
    print_table(result.names, itertools.islice(remaining, _PAGE_ROWS), right=result.numeric)
    while page := list(itertools.islice(remaining, _PAGE_ROWS)):
        print()
        print_table(result.names, page, right=result.numeric)

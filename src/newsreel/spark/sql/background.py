"""A query on a thread of its own, so that Ctrl-C never lands inside a call to the JVM."""

import contextlib
import queue
import secrets
import threading
from collections.abc import Iterator
from typing import Any, Self

from pyspark.sql import SparkSession

from newsreel.client.blocking import BlockingJournalClient
from newsreel.model.errors import NewsreelError
from newsreel.spark.errors import SparkError
from newsreel.spark.jvm.errors import plain_errors
from newsreel.spark.jvm.sessions import cancel_jobs
from newsreel.spark.sql import catalog
from newsreel.spark.sql.results import QueryResult

_WAITING_BATCHES = 2
_POLL_SECONDS = 0.1


class BackgroundQuery:
    """Leaving its block early cancels its jobs, and does not wait for them."""

    def __init__(
        self,
        spark: SparkSession,
        client: BlockingJournalClient,
        text: str,
        skip_gaps: bool,
        bad_records: str,
        bounds: catalog.Bounds = catalog.WHOLE,
    ) -> None:
        self._spark = spark
        self._bounds = bounds
        self._group = f"newsreel-{secrets.token_hex(8)}"
        self._left = threading.Event()
        # The result, then its batches, then None. An error may take the place of any.
        self._items: queue.Queue[Any] = queue.Queue(_WAITING_BATCHES)
        self._first: list[Any] = []
        self._work = threading.Thread(
            target=self._run, args=(client, text, skip_gaps, bad_records), daemon=True
        )

    def __enter__(self) -> Self:
        self._work.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._left.set()
        if failure is not None:
            threading.Thread(
                target=cancel_jobs, args=(self._spark, self._group), daemon=True
            ).start()

    def result(self) -> QueryResult:
        """It waits for the first rows too, so that nothing is printed before an early error."""
        result: QueryResult = self._next()
        self._first = [self._next()]
        return result

    def batches(self) -> Iterator[Any]:
        while (batch := self._first.pop() if self._first else self._next()) is not None:
            yield batch

    def _next(self) -> Any:
        if isinstance(item := self._items.get(), Exception):
            raise item
        return item

    def _run(
        self, client: BlockingJournalClient, text: str, skip_gaps: bool, bad_records: str
    ) -> None:
        try:
            with plain_errors(), contextlib.ExitStack() as gaps:
                self._spark.sparkContext.setJobGroup(self._group, text, interruptOnCancel=True)
                frame = catalog.query(
                    self._spark,
                    client,
                    text,
                    skipping_gaps=gaps if skip_gaps else None,
                    bad_records=bad_records,
                    bounds=self._bounds,
                    lasting=True,
                )
                self._put(result := QueryResult(frame))
                if not all(map(self._put, result.batches())):
                    return
            self._put(None)
        except NewsreelError as error:
            self._put(error)
        except Exception as error:
            self._put(SparkError(f"{type(error).__name__}: {error}"))

    def _put(self, item: Any) -> bool:
        while not self._left.is_set():
            with contextlib.suppress(queue.Full):
                self._items.put(item, timeout=_POLL_SECONDS)
                return True
        return False

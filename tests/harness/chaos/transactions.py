"""Publishers of transactions across two tables, some of which give up or die in their commits."""

import asyncio
import collections
import contextlib
import random
import traceback
from dataclasses import dataclass

import newsreel.aio
from newsreel.client.journals import source_of
from newsreel.model import errors
from newsreel.model.spec import JournalSpec
from newsreel.testing import eventually
from tests.harness.chaos.checker import Violation
from tests.harness.chaos.load import HASTY_SECONDS, PATIENT_SECONDS

SELECTOR = "chaos=transactions"
SPECS = [
    JournalSpec(f"{table}/part={part}", {"table": table, "chaos": "transactions"})
    for table in ("debits", "credits")
    for part in range(2)
]
ROWS = 8
_OUTAGE_ERRORS = (errors.UnavailableError, errors.OutcomeUnknownError, errors.HeadUnknownError)


@dataclass
class Transaction:
    """`shows` is what its publisher was told, or None if it could not know."""

    shows: bool | None = False


def check_transactions(transactions, rows):
    """`rows` are the committed ones, each as the index of its transaction and its own."""
    found = collections.defaultdict(list)
    for id, row in rows:
        found[id].append(row)
    for id, one in enumerate(transactions):
        if found[id] and sorted(found[id]) != list(range(ROWS)):
            yield Violation("torn transaction", f"{id} shows the rows {sorted(found[id])}")
        elif one.shows is not None and one.shows != bool(found[id]):
            kind = "commit lost" if one.shows else "rollback shows"
            yield Violation(kind, f"transaction {id}")


class TransactionLoad:
    def __init__(self, urls, seed, violations):
        self.transactions = []
        self._url = ",".join(urls)
        self._rng = random.Random(f"transactions {seed}")
        self._violations = violations
        self._stopping = False
        self._committed = 0
        self._tasks = []

    def summary(self):
        told = collections.Counter(one.shows for one in self.transactions)
        return f"transactions: {told[True]} committed, {told[False]} not, {told[None]} unknown"

    async def start(self):
        async with newsreel.aio.connect(self._url, timeout=PATIENT_SECONDS) as client:
            await client.apply(*SPECS)
        kinds = ((PATIENT_SECONDS, False), (HASTY_SECONDS, False), (HASTY_SECONDS, True))
        self._tasks = [asyncio.create_task(self._publish(*kind)) for kind in kinds]

    async def wait_for_progress(self, seconds):
        before = self._committed
        await eventually(lambda: self._committed > before + 1, seconds, what="transactions")

    async def store_everything(self):
        async with newsreel.aio.connect(self._url, timeout=PATIENT_SECONDS) as client:
            await asyncio.gather(*(client.flush(spec.name) for spec in SPECS))

    async def finish(self, seconds):
        """The brokers have `seconds` to finish what publishers left."""
        self._stopping = True
        await asyncio.wait(self._tasks)
        faults = []

        async def are_whole():
            async with client.subscribe(SELECTOR, follow=False) as messages:
                rows = [(one.value["id"], one.value["row"]) async for one in messages]
            faults[:] = check_transactions(self.transactions, rows)
            return not faults

        async with newsreel.aio.connect(self._url, timeout=PATIENT_SECONDS) as client:
            with contextlib.suppress(TimeoutError):
                await eventually(are_whole, seconds)
        self._violations += faults

    async def close(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _publish(self, timeout, dies):
        while not self._stopping:
            try:
                async with (
                    newsreel.aio.connect(self._url, timeout=timeout) as client,
                    client.publisher(SELECTOR) as publisher,
                ):
                    while not self._stopping:
                        await asyncio.sleep(self._rng.uniform(0, 0.3))
                        await self._transact(client, publisher, dies)
                        self._committed += timeout == PATIENT_SECONDS
            except Exception as error:
                expected = errors.NewsreelError if dies else _OUTAGE_ERRORS
                if timeout == PATIENT_SECONDS or not isinstance(error, expected):
                    detail = "".join(traceback.format_exception(error))
                    self._violations.append(Violation("client error", detail))
                await asyncio.sleep(0.2)

    async def _transact(self, client, publisher, dies):
        id, transaction = len(self.transactions), Transaction()
        self.transactions.append(transaction)
        with contextlib.suppress(InterruptedError):
            async with publisher.transaction():
                for row in range(ROWS):
                    await publisher.publish({"id": id, "row": row}, key=row)
                await publisher.flush()
                if self._rng.random() < 0.1:
                    raise InterruptedError
                if dies and self._rng.random() < 0.3:
                    self._tasks.append(asyncio.create_task(self._hang_up(client)))
                transaction.shows = None
            transaction.shows = True

    async def _hang_up(self, client):
        """To the brokers, that is its death."""
        await asyncio.sleep(self._rng.uniform(0, 0.01))
        await source_of(client).links.close()

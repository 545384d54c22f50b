"""Appending a transaction's ACKs, whatever has become of its tables since its rows were appended.

Readers keep a key's order by taking all that lies before a cut first, and a transaction's rows
count where its ACK is. If keys moved between the rows and the ACK, a later row could lie in
another partition on the same side of the cut. So the writer then asks for one more cut.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Mapping

from newsreel.client.journals import JournalClient, change_table, source_of, submit_content
from newsreel.client.reader import read_through_brokers
from newsreel.client.router import Attempts, Router
from newsreel.model.epoch import PRUNED
from newsreel.model.errors import (
    ConflictError,
    GapError,
    JournalNotFoundError,
    NewsreelError,
    TableChangedError,
)
from newsreel.model.registers import Conditions
from newsreel.model.table import ANY_VERSION
from newsreel.model.transactions import Guard, Partitioning
from newsreel.model.values import Chunk, Head
from newsreel.wire import messages as wire
from newsreel.wire.errors import ForgottenError


async def append_acks(
    client: JournalClient, acks: Mapping[str, bytes], partitionings: Mapping[str, Partitioning]
) -> dict[str, int]:
    """Where each journal now ends. `partitionings` has, by journal, what its rows were dealt by.

    Some may land and others not, so rows in several journals are committed by `commit_acks`.
    """
    ends, late = await _append(client, acks, partitionings, is_exact=True)
    await cut_behind(client, {name: ends[name] for name in late}, partitionings)
    return ends


async def append_late_acks(
    client: JournalClient, acks: Mapping[str, bytes], partitionings: Mapping[str, Partitioning]
) -> dict[str, int]:
    """As `append_acks`, under any version of the tables, and with no cut."""
    return (await _append(client, acks, partitionings, is_exact=False))[0]


async def cut_behind(
    client: JournalClient, ends: Mapping[str, int], partitionings: Mapping[str, Partitioning]
) -> None:
    """Put the ACKs that end here before all later rows, in each table whose keys have moved."""
    by_partitioning: dict[Partitioning, dict[str, int]] = {}
    for journal in sorted(ends.keys() & partitionings.keys()):
        if partitionings[journal].version != ANY_VERSION:
            by_partitioning.setdefault(partitionings[journal], {})[journal] = ends[journal]
    for partitioning, some in by_partitioning.items():
        await _cut(client, some, partitioning)


async def append_ack(
    client: JournalClient,
    journal: str,
    ack: bytes,
    partitioning: Partitioning | None,
    guard: Guard | None = None,
    *,
    is_exact: bool = True,
) -> tuple[int, bool] | None:
    """Where it ends, and whether it may have come after a change of its table.

    None if the journal was deleted, or is of another table now: it has no readers left to tell.
    """
    late = exact = None
    if partitioning is not None:
        late = Conditions(table=(partitioning.id, ANY_VERSION))
        exact = Conditions(table=(partitioning.id, partitioning.version))
    with contextlib.suppress(JournalNotFoundError, TableChangedError):
        if guard is not None:
            return await _append_once(client, journal, ack, guard, exact, late)
        if is_exact:
            with contextlib.suppress(TableChangedError):
                return (await submit_content(client, journal, ack, exact)).end, False
        return (await submit_content(client, journal, ack, late)).end, True
    return None


async def _append(
    client: JournalClient,
    acks: Mapping[str, bytes],
    partitionings: Mapping[str, Partitioning],
    is_exact: bool,
) -> tuple[dict[str, int], list[str]]:
    """The ends, and the journals whose ACKs came late."""
    appends = [
        append_ack(client, journal, ack, partitionings.get(journal), is_exact=is_exact)
        for journal, ack in acks.items()
    ]
    if len(appends) == 1:
        outcomes: list[tuple[int, bool] | BaseException | None] = [await appends[0]]
    else:
        outcomes = await asyncio.gather(*appends, return_exceptions=True)
    ends, late = {}, []
    for journal, outcome in zip(acks, outcomes, strict=True):
        if isinstance(outcome, BaseException):
            raise outcome
        if outcome is not None:
            ends[journal] = outcome[0]
            late += [journal] * outcome[1]
    return ends, late


async def _append_once(
    client: JournalClient,
    journal: str,
    ack: bytes,
    guard: Guard,
    exact: Conditions | None,
    late: Conditions | None,
) -> tuple[int, bool]:
    """Its writer is its producer and its sequence its clock, so the primary drops any repeat.

    A primary that has forgotten that writer refuses it. Only the journal's bytes can then say
    whether it has landed.
    """
    router = source_of(client)
    assert isinstance(router, Router)
    call = wire.Append(0, journal, guard.producer, guard.clock, 0, guard.position, ack, exact)
    is_late, attempts = False, Attempts(router, journal)
    while True:
        try:
            return await _send(attempts, call), is_late
        except TableChangedError:
            if is_late:
                raise
        except ForgottenError as error:
            if is_late:
                await attempts.failed(error)
            # In this order: a copy that lands after the search is remembered, or refuses this.
            call.since = (await router.call(wire.Open(0, journal), wire.Opened, journal)).position
            if (end := await _find(router, journal, ack, guard.offset)) is not None:
                return end, True
        # A refusal stays the outcome of its sequence, so the next try has another.
        is_late, call.sequence, call.conditions = True, guard.clock + 1, late


async def _send(attempts: Attempts, call: wire.Append) -> int:
    is_open = True
    while True:
        try:
            async with asyncio.timeout(attempts.remaining + 1):
                link = await attempts.link()
                if not is_open:
                    await link.call(wire.Open(0, call.journal), wire.Opened)
                answer: wire.Appended = await link.answer(call)
                return answer.end
        except TimeoutError:
            raise attempts.give_up() from None
        except ForgottenError:
            raise
        except NewsreelError as error:
            is_open = False
            await attempts.failed(error)


async def _find(router: Router, journal: str, ack: bytes, offset: int) -> int | None:
    """Where the ACK ends, if it lies beyond that offset. Its UUID makes its bytes unique.

    If all is pruned up to beyond there, it may have been too. Its rows are gone then, and a repeat
    could only do harm, so it counts as found.
    """
    read = functools.partial(read_through_brokers, router, "", journal, wait=True, by_broker=True)
    head = (await router.call(wire.Stat(0, journal), Head, journal)).offset
    while offset < head:
        recent = b""
        try:
            async with contextlib.aclosing(read(offset, head)) as chunks:
                async for chunk in chunks:
                    recent, offset = recent[-len(ack) :] + chunk.data, chunk.end
                    if (at := recent.find(ack)) >= 0:
                        return offset - len(recent) + at + len(ack)
        except GapError as gap:
            if gap.reason == PRUNED and await _is_pruned(read(0, 1), gap.end):
                return gap.end
            offset = gap.end
    return None


async def _is_pruned(first_byte: AsyncGenerator[Chunk], end: int) -> bool:
    try:
        async with contextlib.aclosing(first_byte):
            await anext(first_byte, None)
    except GapError as gap:
        return gap.reason == PRUNED and gap.end >= end
    return False


async def _cut(client: JournalClient, ends: dict[str, int], partitioning: Partitioning) -> None:
    record = (await client.journal(min(ends))).table
    while (
        record
        and record.id == partitioning.id
        and Partitioning.of(record).digest != partitioning.digest
    ):
        # One cut serves all the writers whose ACKs it follows.
        offsets = record.cuts[-1].offsets if record.cuts else {}
        if all(offsets.get(name, 0) >= ends[name] for name in ends.keys() & record.partitions):
            return
        stamp = (record.id, record.version)
        try:
            await change_table(client, wire.ChangeTable(0, record.name, "cut", stamp))
            return
        except ConflictError:
            record, _ = await change_table(
                client, wire.ChangeTable(0, record.name, "describe", stamp)
            )
            if record and record.stamp == stamp:
                raise

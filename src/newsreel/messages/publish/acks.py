"""Appending a transaction's ACKs, whatever has become of its tables since its rows were appended.

Readers keep a key's order by taking all that lies before a cut first, and a transaction's rows
count where its ACK is. If keys moved between the rows and the ACK, a later row could lie in
another partition on the same side of the cut. So the writer then asks for one more cut.
"""

import asyncio
import zlib
from collections.abc import Mapping
from typing import Self

import msgspec

from newsreel.client.journals import JournalClient, change_table, submit_content
from newsreel.model.errors import ConflictError, JournalNotFoundError, TableChangedError
from newsreel.model.registers import Conditions
from newsreel.model.table import ANY_VERSION, TableRecord
from newsreel.wire import messages as wire


class Partitioning(msgspec.Struct, frozen=True, array_like=True):
    """A version of a table. `digest` is the same for those that give keys the same partitions."""

    id: str
    version: int
    digest: int

    @classmethod
    def of(cls, record: TableRecord) -> Self:
        keys = record.partitioned_by
        first = {one.name: one.versions[0].stored for one in record.columns if not one.dropped_at}
        lasting = keys and [first.get(name, name) for name in keys]
        digest = zlib.crc32(msgspec.json.encode([record.partitions, record.key is None, lasting]))
        return cls(record.id, record.version, digest)

    def is_partitioned_as(self, other: Self) -> bool:
        return (self.id, self.digest) == (other.id, other.digest)


async def append_acks(
    client: JournalClient, acks: Mapping[str, bytes], partitionings: Mapping[str, Partitioning]
) -> dict[str, int]:
    """Where each journal now ends. `partitionings` has, by journal, what its rows were dealt by.

    A journal that was deleted, or is of another table now, has no readers left to tell.
    """
    ends, late = await _append(client, acks, partitionings, is_exact=True)
    if late:
        ends |= await append_late_acks(client, {name: acks[name] for name in late}, partitionings)
        await cut_behind(client, {name: ends[name] for name in late if name in ends}, partitionings)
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
    for journal in ends.keys() & partitionings.keys():
        by_partitioning.setdefault(partitionings[journal], {})[journal] = ends[journal]
    for partitioning, some in by_partitioning.items():
        await _cut(client, some, partitioning)


async def _append(
    client: JournalClient,
    acks: Mapping[str, bytes],
    partitionings: Mapping[str, Partitioning],
    is_exact: bool,
) -> tuple[dict[str, int], list[str]]:
    """The ends, and the journals whose table refused."""
    appends = {}
    for journal, ack in acks.items():
        conditions = None
        if (partitioning := partitionings.get(journal)) is not None:
            conditions = Conditions(
                table=(partitioning.id, partitioning.version if is_exact else ANY_VERSION)
            )
        appends[journal] = submit_content(client, journal, ack, conditions)
    if len(appends) > 1:
        await asyncio.gather(*appends.values(), return_exceptions=True)
    ends, refused = {}, []
    for journal, append in appends.items():
        try:
            ends[journal] = (await append).end
        except TableChangedError:
            refused.append(journal)
        except JournalNotFoundError:
            pass
    return ends, refused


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

"""Looks at a shard's sources, and says whether its state still is of them."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from newsreel.consumer.coordination.records import SPECS, decode
from newsreel.consumer.queries import QueryError
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.consumer.runtime.key_shares import (
    REBUILD,
    KeyShare,
    SourcesBehindError,
    first_share,
    followed,
    needs_history,
    share_before_records,
)
from newsreel.consumer.spec import ShardSpec, Source
from newsreel.formats.keys.table_key import TableKey
from newsreel.messages.position import holds_rows_read, is_of_earlier_build
from newsreel.model.errors import (
    JournalNotFoundError,
    NewsreelError,
    OffsetNotAvailableError,
    TableChangedError,
    UnavailableError,
)
from newsreel.model.labels import TABLE
from newsreel.model.table import TableRecord
from newsreel.model.values import Journal

_CUT_POLL_SECONDS = 0.05
# The oldest process takes less to add a table's new partitions to a shard's spec.
_SPEC_SECONDS = 10.0
# While the brokers are away, queries go by what the shard last found.
_LOOK_SECONDS = 2.0
_CONFLICT = 409


@dataclasses.dataclass(frozen=True)
class Finding:
    """What a shard found under this `spec`. With a `refusal`, its state answers no query."""

    spec: ShardSpec
    records: dict[str, TableRecord]
    shares: dict[str, KeyShare]
    refusal: str = ""

    def is_of(self, records: Mapping[str, TableRecord]) -> bool:
        return all(
            (known := self.records.get(name)) and known.id == now.id and known.layout >= now.layout
            for name, now in records.items()
        )

    def check_key(self, key: object) -> None:
        """Refuse a query that this key has led here, unless all of the key's rows have too."""
        own = set(self.spec.journals)
        for name, record in self.records.items():
            if not self.shares[name].deal:
                raise QueryError(
                    f"the partitions of table {name!r} have changed, so a key's rows lie in "
                    "several shards. Ask them all, with ?shard=*",
                    _CONFLICT,
                )
            if record.key is not None and own.issubset(record.partitions):
                journal = record.partitions[TableKey(record).partition_for(key)]
                if journal not in own:
                    raise UnavailableError(
                        f"this key is in {journal!r}, which the shard {self.spec.id!r} does not "
                        "read. If the table has just changed, try again. If not, name the shard."
                    )


class Sources:
    """It belongs to the loop. `finding` is the last that `judge` made."""

    def __init__(self, process: ProcessContext) -> None:
        self.finding: Finding | None = None
        self._client = process.client
        self._keys = process.keys
        self._application = process.definition.record

    async def judge(
        self, spec: ShardSpec, shares: Mapping[str, KeyShare], offsets: Mapping[str, int]
    ) -> tuple[list[tuple[Source, Journal]], dict[str, KeyShare]]:
        """What to read, and the shares to go on with, for state that has got to these offsets."""
        records: dict[str, TableRecord] = {}
        try:
            # Where keys were dealt anew is known only once the table resumes.
            while True:
                own = await self._describe(spec)
                if not any(record.next_cut for record in _records(own).values()):
                    break
                await asyncio.sleep(_CUT_POLL_SECONDS)
            records, shares = _records(own), dict(shares)
            found = list(zip(spec.sources, own, strict=True))
            for name, record in records.items():
                members = [one for one in own if one.table and one.table.name == name]
                shares[name], more = await self._follow(record, members, shares, offsets)
                found += more
        except (JournalNotFoundError, TableChangedError) as error:
            if isinstance(error, SourcesBehindError) and self._application.sources:
                await asyncio.sleep(_SPEC_SECONDS)
            self.finding = Finding(spec, records, {}, str(error))
            raise
        self.finding = Finding(spec, records, shares)
        return found, shares

    async def check_heads(self, spec: ShardSpec, offsets: Mapping[str, int]) -> None:
        """A read that follows would wait past the head without a word, then begin in a record."""

        async def check(name: str) -> None:
            if offsets[name] > (head := (await self._client.head(name)).offset):
                error = OffsetNotAvailableError(
                    f"the shard has read {name!r} up to {offsets[name]}, but it ends at {head}, so "
                    "it is another journal now. Restore the old one, or run "
                    "`newsreel shards retry --rebuild`."
                )
                if self.finding is not None:
                    self.finding = dataclasses.replace(self.finding, refusal=str(error))
                raise error

        read = (one for one in spec.sources if offsets.get(one.journal, 0) > one.min_offset)
        await asyncio.gather(*(check(source.journal) for source in read))

    async def for_query(self, spec: ShardSpec, look: bool) -> Finding | None:
        """None until the shard has judged its sources: with `look`, as they are now."""
        records: dict[str, TableRecord] = {}
        if look:
            try:
                with contextlib.suppress(TimeoutError, UnavailableError):
                    async with asyncio.timeout(_LOOK_SECONDS):
                        records = _records(await self._describe(spec))
            except JournalNotFoundError as error:
                raise _refused(spec, error) from None
        finding = self.finding
        if finding is None or finding.spec != spec or not finding.is_of(records):
            return None
        if finding.refusal:
            raise _refused(spec, finding.refusal)
        return finding

    async def _describe(self, spec: ShardSpec) -> list[Journal]:
        async def describe(name: str) -> Journal:
            try:
                return await self._client.journal(name)
            except JournalNotFoundError:
                raise JournalNotFoundError(
                    f"the source {name!r} does not exist. Create it, or give the shard "
                    "`delete: true` with `newsreel shards edit`.",
                    journal=name,
                ) from None

        return await asyncio.gather(*map(describe, spec.journals))

    async def _follow(
        self,
        record: TableRecord,
        members: Sequence[Journal],
        shares: Mapping[str, KeyShare],
        offsets: Mapping[str, int],
    ) -> tuple[KeyShare, list[tuple[Source, Journal]]]:
        """The share of one table, and the other shards' partitions that it must sift."""
        own = {journal.name for journal in members}
        share, listed = _share_so_far(record, members, shares.get(record.name), offsets), []
        if share.unsifted if share else needs_history(record, own):
            listed = await self._partitions(record)
        if share is None:
            firsts = {one.name: max(source.min_offset, one.first) for source, one in listed}
            share = first_share(record, own, firsts)
        share = followed(share, record, own, self._application.routes_by_key)
        others = share.unsifted.keys() - own
        return share, [(source, one) for source, one in listed if one.name in others]

    async def _partitions(self, record: TableRecord) -> list[tuple[Source, Journal]]:
        """Each as the shard whose source it is reads it, so that a `min_offset` holds for all."""
        specs = (decode(one, ShardSpec) for one in (await self._keys.range(SPECS)).changed)
        sources = {source.journal: source for spec in specs for source in spec.sources}
        listed = {one.name: one for one in await self._client.journals(f"{TABLE}={record.name}")}
        # A token that does not reach one must fail the shard, and not hide its rows.
        found = [listed.get(name) or await self._client.journal(name) for name in record.partitions]
        # As of this record, so that their reads end if it has changed since.
        found = [replace(one, spec=record.applied_to(one.spec), table=record) for one in found]
        return [(sources.get(one.name) or Source(one.name), one) for one in found]


def _share_so_far(
    record: TableRecord,
    members: Sequence[Journal],
    saved: KeyShare | None,
    offsets: Mapping[str, int],
) -> KeyShare | None:
    """None if no state was made of this table, or of an earlier one of its name."""
    read = {name for name, offset in offsets.items() if offset}
    has_state = not read.isdisjoint(record.partitions + record.former)
    if saved is not None and saved.id == record.id:
        return saved if has_state or saved.sifts else None
    if saved is None and not is_of_earlier_build(record, read):
        return share_before_records(record, [one.name for one in members]) if has_state else None
    if saved is not None and not (read or saved.sifts):
        return None
    if saved is not None and holds_rows_read(members, offsets):
        return replace(saved, id=record.id, since=0)
    raise TableChangedError(
        f"table {record.name!r} was deleted and made again, or rebuilt, and this shard's state "
        f"is of the old one. {REBUILD}.",
        journal=members[0].name,
    )


def _records(journals: Iterable[Journal]) -> dict[str, TableRecord]:
    """The newest of each table."""
    found = sorted((one.table for one in journals if one.table), key=lambda one: one.version)
    return {record.name: record for record in found}


def _refused(spec: ShardSpec, reason: NewsreelError | str) -> QueryError:
    return QueryError(f"the shard {spec.id!r} answers no query: {reason}", _CONFLICT)

"""The asyncio client for journals."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Self, TypeVar, cast

import msgspec
from msgspec.structs import replace

from newsreel.client.bucket import Bucket, names_a_store
from newsreel.client.content import Content, FileRange, take_content
from newsreel.client.reader import read_through_brokers
from newsreel.client.router import Router
from newsreel.client.timing import with_times
from newsreel.client.writer import Writer
from newsreel.model.environment import SYSTEM, Environment
from newsreel.model.epoch import PRUNED
from newsreel.model.errors import (
    ClosedError,
    GapError,
    HeadUnknownError,
    InvalidInputError,
    OffsetNotAvailableError,
)
from newsreel.model.formats import SPEC
from newsreel.model.fragment import LAST_OFFSET, Fragment, check_offset
from newsreel.model.names import check_journal_name
from newsreel.model.registers import Conditions, make_conditions
from newsreel.model.selector import Selector, parse_selector
from newsreel.model.spec import Change, JournalSpec, spec_too_large
from newsreel.model.table import Stamp, TableRecord, record_for
from newsreel.model.times import Times
from newsreel.model.units import Time, is_number, unix_micros, unix_seconds
from newsreel.model.values import (
    Applied,
    Broker,
    Chunk,
    ClusterView,
    Commit,
    DeletedJournal,
    Head,
    Journal,
    Restored,
)
from newsreel.records.marks import Mark
from newsreel.records.seeker import Query
from newsreel.store.urls import normalise
from newsreel.wire import messages as wire
from newsreel.wire.auth.credentials import Credentials

T = TypeVar("T")

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 30.0
_FIRST_TIDY = 1024


class JournalClient:
    """Talks to the brokers at `url`, one address or several separated by commas.

    Each operation is retried until it has made no progress for `timeout` seconds.
    With a `zone`, reads prefer a replica there. A store's URL reads what is stored, with no broker.
    """

    url: str
    _env: Environment = SYSTEM
    _reads_records_ahead = True

    def __init__(
        self,
        url: str,
        *,
        zone: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        credentials: Credentials | None = None,
    ) -> None:
        if not isinstance(url, str):
            raise InvalidInputError(f"give brokers as text, separated by commas, not as {url!r}.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidInputError(f"timeout must be a positive number of seconds, not {timeout}.")
        if not isinstance(zone, str | None):
            raise InvalidInputError(f"zone must be text such as 'eu-west-1a', not {zone!r}.")
        self._credentials = credentials = credentials or Credentials.from_environment()
        self._source = (
            Bucket(url) if names_a_store(url) else Router(url, timeout, credentials, self._env)
        )
        self._zone = zone or ""
        self._writers: dict[str, Writer] = {}
        self._tidy_at = _FIRST_TIDY
        self._closed = False
        self._farewells: dict[Callable[[], Awaitable[None]], None] = {}
        self.url = self._source.url

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Wait for appends under way, then disconnect."""
        self._closed = True
        writers, self._writers = self._writers, {}
        try:
            await asyncio.gather(*(farewell() for farewell in list(self._farewells)))
            await asyncio.gather(*(writer.close() for writer in writers.values()))
        finally:
            await self._source.close()

    async def apply(self, *specs: JournalSpec | Change, dry_run: bool = False) -> list[Applied]:
        """Create or update journals. All are checked before any is changed."""
        changes = [Change(one.name, one) if isinstance(one, JournalSpec) else one for one in specs]
        for change in changes:
            if not isinstance(change, Change):
                raise InvalidInputError(
                    f"apply takes JournalSpecs, not a {type(change).__name__}. "
                    "To apply a list of them, write apply(*specs)."
                )
        encoded = [msgspec.msgpack.encode(change) for change in changes]
        for change, data in zip(changes, encoded, strict=True):
            if len(data) > wire.MAX_CHANGE_BYTES:
                raise spec_too_large(change.name)
        call = wire.Apply(0, encoded, bool(dry_run), SPEC.version)
        return await self._source.call(call, list[Applied])

    async def delete(self, name: str) -> None:
        """Remove a journal from the catalog. Its files stay in the store."""
        await self.apply(Change(name, None))

    async def journals(self, selector: str = "") -> list[Journal]:
        """The journals that match, in order of name."""
        return await list_journals(self._page, parse_selector(selector))

    async def _page(self, call: wire.ListJournals) -> tuple[list[Journal], bool]:
        return await self._source.call(call, tuple[list[Journal], bool])

    async def journal(self, name: str) -> Journal:
        """The journal of this name, or JournalNotFoundError."""
        return await self._ask(name, wire.Describe(0, name), Journal)

    async def brokers(self) -> list[Broker]:
        """The live brokers, in order of id."""
        return await self._source.call(wire.ListBrokers(0), list[Broker])

    async def shrink_cluster(self) -> int:
        """Declare that the brokers that have left are gone for good; return how many are left.

        If that is one, journals that state no `replication` take appends on its disk alone.
        """
        return await self._source.call(wire.Shrink(0), int)

    async def append(
        self,
        name: str,
        data: Content,
        *,
        offset: int | None = None,
        check_registers: Mapping[str, str] | str | None = None,
        set_registers: Mapping[str, str | None] | None = None,
    ) -> Commit:
        """Append bytes, or the rest of a seekable file, atomically; return once replicated.

        It applies only if the journal ends at `offset`, and its registers match
        `check_registers` (or it has none). `set_registers` changes them with the append;
        a value of None removes one.
        """
        if type(data) is bytes and offset is None and check_registers is None and not set_registers:
            return await (self._writers.get(name) or self._new_writer(name)).submit(data, None)
        return await self.submit(
            name, data, offset=offset, check_registers=check_registers, set_registers=set_registers
        )

    def submit(
        self,
        name: str,
        data: Content,
        *,
        offset: int | None = None,
        check_registers: Mapping[str, str] | str | None = None,
        set_registers: Mapping[str, str | None] | None = None,
    ) -> asyncio.Future[Commit]:
        """Start an append without waiting. Those to one journal apply in the order of the calls.

        A failed condition, or a record that its table refuses, fails its own append. Any other
        failure also fails those behind it.
        A file of more than 1 MiB is read as it is sent, so leave it alone until the outcome.
        """
        conditions = make_conditions(offset, check_registers, set_registers)
        return self._submit(name, data if type(data) is bytes else take_content(data), conditions)

    def _submit(
        self, name: str, data: bytes | FileRange, conditions: Conditions | None
    ) -> asyncio.Future[Commit]:
        writer = self._writers.get(name) or self._new_writer(name)
        return writer.submit(data, conditions)

    async def head(self, name: str) -> Head:
        """The journal's end and registers. They reflect every append acknowledged so far."""
        return await self._ask(name, wire.Stat(0, name), Head)

    def read(
        self,
        name: str,
        offset: int | None = None,
        *,
        end: int | None = None,
        follow: bool = False,
        skip_gaps: bool = False,
    ) -> AsyncGenerator[Chunk]:
        """The journal's bytes from `offset` to `end` or its head.

        `offset` is by default the first that was not pruned; -1 is the head. With `follow` it
        waits for more instead of stopping at the head. Bytes that are gone raise GapError;
        with `skip_gaps` they are logged and passed over.
        """
        return self._read(name, offset, end, follow, skip_gaps, None)

    async def _read(
        self,
        name: str,
        offset: int | None,
        end: int | None,
        follow: bool,
        skip_gaps: bool,
        table: Stamp | None,
        timed: bool = False,
    ) -> AsyncGenerator[Chunk]:
        check_journal_name(name)
        at = 0 if offset is None else offset
        check_offset("offset", at, -1)
        if end is not None:
            check_offset("end", end, max(at, 0))
        if at == -1:
            at = (await self.head(name)).offset
        start, stop = at, LAST_OFFSET if end is None else end
        # What a broker has at hand needs no word from the primary, which may be away.
        bounded = bool(follow)
        unproven = None
        if not follow and end is None:
            stop, unproven = await self._last_readable(name, start)
            bounded = True
        while at < stop:
            try:
                async with contextlib.aclosing(
                    self._chunks(name, at, stop, bounded, table, timed)
                ) as chunks:
                    async for chunk in chunks:
                        at = chunk.end
                        yield chunk
            except GapError as gap:
                if offset is not None or at or gap.reason != PRUNED:
                    if not skip_gaps:
                        raise
                    log.warning("skipping a gap: %s", gap)
                at = gap.end
                continue
            if at < stop:
                head, unproven = await self._last_readable(name, start)
                stop, bounded = min(stop, head), True
        if unproven is not None and (end is None or at < end):
            raise unproven

    async def offset_at(self, name: str, time: Time) -> int:
        """The offset of the first append at or after a time, or else the head.

        A number is in unix seconds, and a datetime needs a zone. Text is as commands take it: an
        age such as "36h", or a date or time such as "2024-01-31", in UTC unless it names a zone.
        """
        return (await seek(self, name, time=unix_micros("time", time))).sought

    async def fragments(
        self,
        name: str,
        offset: int = 0,
        *,
        sign: float | None = None,
        limit: int | None = None,
    ) -> list[Fragment]:
        """The stored files that end beyond `offset`, and the spans that only brokers hold.

        With `sign`, each file has a `url` that is good for so many seconds, if its store can.
        One that ends sooner, with the token or the broker's credentials, says so in `url_expires`.
        """
        check_offset("offset", offset, 0)
        if sign is not None and not (is_number(sign) and 0 < sign <= wire.MAX_SIGN_SECONDS):
            raise InvalidInputError(
                f"sign must be a number of seconds, up to {wire.MAX_SIGN_SECONDS}, not {sign!r}."
            )
        most = LAST_OFFSET if limit is None else limit
        check_offset("limit", most, 1)
        found: list[Fragment] = []
        more = True
        while more and len(found) < most:
            start = found[-1].end if found else offset
            size = min(most - len(found), wire.FRAGMENTS_PER_PAGE)
            call = wire.ListFragments(0, name, start, float(sign or 0), size)
            page, more = await self._ask(name, call, tuple[list[Fragment], bool])
            found += page
        return found[:most]

    async def prune(
        self,
        name: str,
        *,
        begin: int = 0,
        end: int | None = None,
        before: Time | None = None,
        dry_run: bool = False,
    ) -> list[Fragment]:
        """Delete the files that lie wholly from `begin` to `end` and have nothing since a time.

        Those stay that have rows of a transaction which may commit beyond them.
        With neither `end` nor `before`, it applies the spec's retention, if that has one.
        `before` is a time as `offset_at` takes it. Returns the files that went.
        """
        check_offset("begin", begin, 0)
        if end is not None:
            check_offset("end", end, begin)
        limit = None if before is None else unix_seconds("before", before)
        return await self._prune(wire.Prune(0, name, begin, end, limit, bool(dry_run), 0))

    async def _prune(self, call: wire.Prune) -> list[Fragment]:
        gone: list[Fragment] = []
        more = True
        while more:
            call.after = gone[-1].end if gone else 0
            page, more = await self._ask(call.journal, call, tuple[list[Fragment], bool])
            gone += page
        return gone

    async def restore(
        self,
        store: str | os.PathLike[str] | None = None,
        selector: str = "",
        *,
        read_only: bool = False,
        dry_run: bool = False,
    ) -> list[Restored]:
        """Add the journals that a store has notes of, by default the cluster's own store.

        Their old cluster must be gone, unless they are only mounted, with `read_only`.
        Look at each outcome: a journal that fails does not stop the others.
        """
        url = normalise(store) if store else ""
        call = wire.Restore(0, url, parse_selector(selector), bool(read_only), bool(dry_run), "")
        done: list[Restored] = []
        while True:
            page, call.after = await self._source.call(call, tuple[list[Restored], str])
            done += page
            if not call.after:
                return sorted(done, key=lambda one: one.name)

    async def store_health(self, selector: str = "") -> dict[str, str]:
        """The stores of the matching journals, each with what is wrong with it, or ""."""
        call = wire.CheckStores(0, parse_selector(selector))
        return await self._source.call(call, dict[str, str])

    async def flush(self, name: str) -> None:
        """Return once the store has every byte appended so far."""
        # The goal is fixed first, or under steady appends each retry would chase a later one.
        end = (await self.head(name)).offset
        await self._ask(name, wire.Flush(0, name, end), type(None))

    async def reset_head(self, name: str) -> int:
        """Give up on bytes that no live broker holds, so that appends resume. Returns the head.

        It changes nothing in a healthy journal. One that only Gazette has written goes on at
        the end of its files.
        """
        return await self._ask(name, wire.ResetHead(0, name), int)

    async def suspend(self, name: str, *, force: bool = False) -> bool:
        """Release the journal's brokers until its next append; say whether it is now suspended.

        Without `force`, a journal that has unstored bytes is left running.
        """
        return await self._ask(name, wire.Suspend(0, name, bool(force)), bool)

    async def _ask(self, name: str, call: wire.Call, result_type: type[T]) -> T:
        check_journal_name(name)
        return await self._source.call(call, result_type, name)

    async def _ask_until_counted(self, call: Query, result_type: type[T]) -> T:
        optional = cast(type[T | None], result_type | None)
        while (answer := await self._ask(call.journal, call, optional)) is None:
            log.info("The records of %r are being counted.", call.journal)
        return answer

    def _chunks(
        self, name: str, offset: int, end: int, wait: bool, table: Stamp | None, timed: bool
    ) -> AsyncGenerator[Chunk]:
        if isinstance(self._source, Bucket):
            chunks = self._source.read(name, offset, end, wait=wait, table=table)
        else:
            ahead = self._reads_records_ahead or not timed
            chunks = read_through_brokers(
                self._source,
                self._zone,
                name,
                offset,
                end,
                wait=wait,
                table=table,
                timed=timed,
                ahead=ahead,
            )

        def ask(offset: int) -> Awaitable[tuple[bytes, int]]:
            return self._ask_until_counted(wire.ReadTimes(0, name, offset, end), tuple[bytes, int])

        return with_times(chunks, ask) if timed else chunks

    async def _last_readable(self, name: str, offset: int) -> tuple[int, HeadUnknownError | None]:
        try:
            head = (await self.head(name)).offset
        except HeadUnknownError as error:
            return error.known, error
        if offset > head:
            raise OffsetNotAvailableError(
                f"cannot read {name!r} from offset {offset}: it ends at {head}. "
                "Read from an earlier offset, or follow the journal to wait for this one.",
                journal=name,
                head=head,
            )
        return head, None

    def _new_writer(self, name: str, key: str = "") -> Writer:
        if self._closed:
            raise ClosedError("the client was closed. Connect again to go on.")
        check_journal_name(name)
        if isinstance(self._source, Bucket):
            raise self._source.refusal()
        if len(self._writers) >= self._tidy_at:
            # Names that came to nothing, as a gateway's callers make up, must not pile up.
            self._writers = {key: one for key, one in self._writers.items() if not one.is_unused}
            self._tidy_at = max(_FIRST_TIDY, 2 * len(self._writers))
        writer = self._writers[key or name] = Writer(self._source, name)
        return writer


# The inner interface: what newsreel's own packages need of a client, and users never see.


def source_of(client: JournalClient) -> Router | Bucket:
    """What carries its calls: the brokers, or a store that is read without them."""
    return client._source


def farewells_of(client: JournalClient) -> dict[Callable[[], Awaitable[None]], None]:
    """What it awaits as it closes, while it can still reach the brokers."""
    return client._farewells


def credentials_of(client: JournalClient) -> Credentials:
    return client._credentials


def submit_content(
    client: JournalClient, name: str, data: bytes | FileRange, conditions: Conditions | None
) -> asyncio.Future[Commit]:
    """As `submit`, with the content already taken and the conditions made."""
    return client._submit(name, data, conditions)


def submit_apart(
    client: JournalClient, name: str, data: bytes | FileRange, conditions: Conditions | None
) -> asyncio.Future[Commit]:
    """As `submit_content`, but out of order with the client's other appends, so none waits."""
    key = f"{name} {client._env.token_hex(8)}"
    sent = client._new_writer(name, key).submit(data, conditions)
    sent.add_done_callback(lambda _: client._writers.pop(key, None))
    return sent


async def reached(client: JournalClient, name: str) -> tuple[int, int]:
    """A position of the journal's append state, and an offset, that it has reached by now."""
    return await (client._writers.get(name) or client._new_writer(name)).reached()


async def list_journals(
    fetch_page: Callable[[wire.ListJournals], Awaitable[tuple[list[Journal], bool]]],
    selector: Selector,
) -> list[Journal]:
    found: list[Journal] = []
    more = True
    while more:
        call = wire.ListJournals(0, selector, found[-1].name if found else "")
        page, more = await fetch_page(call)
        found += page
    return with_records(found)


def with_records(journals: list[Journal]) -> list[Journal]:
    """A page names each table's record once. Of several pages, the last has the newest."""
    records = {one.table.name: one.table for one in journals if one.table}
    if not records:
        return journals
    shared = (record_for(one.spec, records) for one in journals)
    return [
        one if record is None else replace(one, spec=record.applied_to(one.spec), table=record)
        for one, record in zip(journals, shared, strict=True)
    ]


async def view_cluster(client: JournalClient, after: int | None = None) -> ClusterView:
    """With `after`, it waits a few seconds for a spec to change beyond that revision."""
    return await client._source.call(wire.ViewCluster(0, after), ClusterView)


async def deleted_journals(client: JournalClient, prefix: str) -> list[DeletedJournal]:
    """Those that were ever appended to."""
    found: list[DeletedJournal] = []
    more = True
    while more:
        call = wire.ListDeleted(0, prefix, found[-1].name if found else "")
        page, more = await client._source.call(call, tuple[list[DeletedJournal], bool])
        found += page
    return found


async def erase_files(
    client: JournalClient, name: str, end: int, *, dry_run: bool = False
) -> list[Fragment]:
    """Prune all the files before an offset, whatever transactions are open in them."""
    return await client._prune(wire.Prune(0, name, 0, end, None, dry_run, 0, erases=True))


async def erase_deleted(
    client: JournalClient, name: str, *, dry_run: bool = False
) -> list[Fragment]:
    """Prune all the files of a deleted journal."""
    return await client._prune(wire.Prune(0, name, 0, None, None, dry_run, 0, deleted=True))


async def change_table(
    client: JournalClient, call: wire.ChangeTable
) -> tuple[TableRecord | None, dict[str, int]]:
    return await client._source.call(call, tuple[TableRecord | None, dict[str, int]])


def read_known(
    client: JournalClient,
    name: str,
    offset: int | None,
    table: Stamp | None,
    *,
    end: int | None = None,
    follow: bool = False,
    skip_gaps: bool = False,
    timed: bool = False,
) -> AsyncGenerator[Chunk]:
    """As `read`, but once the journal's table has changed it raises TableChangedError.

    So every byte that it gives was appended under that version of the table, or an earlier one.
    If it is `timed`, each chunk is a TimedChunk.
    """
    return client._read(name, offset, end, follow, skip_gaps, table, timed)


async def seek(
    client: JournalClient,
    name: str,
    *,
    offset: int | None = None,
    number: int | None = None,
    time: int | None = None,
) -> Mark:
    """The head, or the place of one of these. It is never before the first unpruned offset.

    That of an `offset` is where its frame begins; of a `time`, in microseconds, before the first
    frame of that time or later; of a `number`, before the frame that commits that record.
    """
    targets = (one and max(0, min(one, LAST_OFFSET)) for one in (offset, number, time))
    return await client._ask_until_counted(wire.Seek(0, name, *targets), Mark)


async def settled_head(client: JournalClient, name: str) -> int:
    """A head that is past every append which has got its time, however slow that is to commit."""
    return (await client._ask(name, wire.Stat(0, name, settled=1), Head)).offset


async def read_times(client: JournalClient, name: str, offset: int, end: int) -> tuple[Times, int]:
    """The times of bytes from `offset` on, and how far they hold, which may be short of `end`."""
    call = wire.ReadTimes(0, name, offset, end)
    packed, reached = await client._ask_until_counted(call, tuple[bytes, int])
    return Times.unpack(packed), reached


async def marks(client: JournalClient, name: str, begin: int, end: int) -> list[Mark]:
    """The places between two offsets that need no reading to find: about one a MiB or a file."""
    found: list[Mark] = []
    while begin < end:
        call = wire.ListMarks(0, name, begin, end)
        page, begin = await client._ask_until_counted(call, tuple[list[Mark], int])
        found += page
    return found

"""Commits rows that are durable already, in all their journals or in none."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, cast

import msgspec

from newsreel.client.acks import append_acks, cut_behind
from newsreel.client.journals import JournalClient, reached, source_of
from newsreel.client.router import Attempts, Router
from newsreel.formats import uuids
from newsreel.model.coordination import TRANSACTIONS, log_for
from newsreel.model.errors import (
    DamagedDataError,
    DiskError,
    HeadUnknownError,
    InvalidInputError,
    JournalNotFoundError,
    LimitExceededError,
    NewerFormatError,
    NewsreelError,
    NotAllowedError,
    OutcomeUnknownError,
    StoreError,
    TableChangedError,
    UnavailableError,
)
from newsreel.model.fragment import Codec
from newsreel.model.transactions import (
    MAX_ACK_BYTES,
    MAX_JOURNALS,
    MAX_PACKED_ACK_BYTES,
    Committed,
    Guard,
    Idempotency,
    Part,
    Partitioning,
)
from newsreel.store.codecs import compress
from newsreel.wire import messages as wire
from newsreel.wire.errors import InDoubtError, UnfinishedError

__all__ = ["Idempotency", "commit_acks", "decide", "finish_cuts", "remembered_answer"]

# A task of Spark has the same ACK in every journal, so a batch's compress well.
_UNPACKED_BYTES = 16 << 10
_IdempotencyOrNone: Any = Idempotency | None


async def commit_acks(
    client: JournalClient,
    acks: Mapping[str, bytes],
    partitionings: Mapping[str, Partitioning],
    uuid: bytes | None = None,
) -> dict[str, int]:
    """Show rows that their writer has committed in a log of its own. Returns the journals' ends.

    It passes over journals that are gone. After an error, call it again with the same ACKs.
    `uuid` is as for `decide`.
    """
    acks = dict(acks)
    while len(acks) > 1:
        try:
            if (call := await _request(client, acks, partitionings, uuid)) is None:
                return await _commit_in_halves(client, acks, partitionings, uuid)
            committed = await _insist(client, call)
        except (JournalNotFoundError, TableChangedError) as error:
            del acks[error.journal]
        else:
            await finish_cuts(client, committed, partitionings)
            # A journal that is not gone then raises why the coordinator gave it up.
            left = {name: ack for name, ack in acks.items() if name not in committed.ends}
            return committed.ends | await append_acks(client, left, partitionings)
    return await append_acks(client, acks, partitionings)


async def _commit_in_halves(
    client: JournalClient,
    acks: Mapping[str, bytes],
    partitionings: Mapping[str, Partitioning],
    uuid: bytes | None,
) -> dict[str, int]:
    """Should this stop halfway, its writer's log has the rest."""
    names, ends = sorted(acks), dict[str, int]()
    for half in (names[: len(names) // 2], names[len(names) // 2 :]):
        ends |= await commit_acks(client, {one: acks[one] for one in half}, partitionings, uuid)
    return ends


async def decide(
    client: JournalClient,
    acks: Mapping[str, bytes],
    partitionings: Mapping[str, Partitioning],
    uuid: bytes | None,
    idempotency: Idempotency | None = None,
) -> Committed:
    """Hand the ACKs to their coordinator, and wait until they have landed.

    `uuid` is theirs, if their producer goes on: each then lands only once. After
    OutcomeUnknownError that producer must write nothing more, not even a rollback. After any
    other NewsreelError nothing was committed, or will be.
    """
    if (call := await _request(client, acks, partitionings, uuid)) is None:
        raise LimitExceededError(
            f"a transaction in {len(acks)} journals, with {sum(map(len, acks.values()))} bytes of "
            "ACKs, is too large to commit as one. Split it."
        )
    if idempotency is not None:
        _check(idempotency)
        call.idempotency = idempotency
    return await _insist(client, call)


async def finish_cuts(
    client: JournalClient, committed: Committed, partitionings: Mapping[str, Partitioning]
) -> None:
    """Those that the coordinator left to its caller."""
    await cut_behind(client, {one: committed.ends[one] for one in committed.uncut}, partitionings)


async def remembered_answer(
    client: JournalClient, key: str, journals: Sequence[str]
) -> Idempotency | None:
    """That of the transaction that committed with this key in these journals' table, if any."""
    call, log = wire.Recall(0, key, list(journals)), log_for(TRANSACTIONS, key)
    return cast(Idempotency | None, await source_of(client).call(call, _IdempotencyOrNone, log))


async def _request(
    client: JournalClient,
    acks: Mapping[str, bytes],
    partitionings: Mapping[str, Partitioning],
    uuid: bytes | None,
) -> wire.Commit | None:
    """None if it would be too large."""
    names, guards = sorted(acks), {}
    data, codec = b"".join(acks[name] for name in names), Codec.NONE
    if _UNPACKED_BYTES < len(data) <= MAX_ACK_BYTES:
        data, codec = b"".join(compress(Codec.ZSTANDARD, [data])), Codec.ZSTANDARD
    if len(data) > MAX_PACKED_ACK_BYTES or len(names) > MAX_JOURNALS:
        return None
    if uuid is not None:
        producer, clock, _ = uuids.parse(uuid)
        places = await asyncio.gather(*(reached(client, name) for name in names))
        guards = {n: Guard(producer, clock, *at) for n, at in zip(names, places, strict=True)}
    parts = [Part(n, len(acks[n]), partitionings.get(n), guards.get(n)) for n in names]
    if len(msgspec.msgpack.encode(parts)) > MAX_PACKED_ACK_BYTES:
        return None
    return wire.Commit(0, parts, data, codec)


def _check(idempotency: Idempotency) -> None:
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(idempotency), type=Idempotency)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInputError(f"this idempotency key cannot be kept: {error}") from None


async def _insist(client: JournalClient, call: wire.Commit) -> Committed:
    router = source_of(client)
    if not isinstance(router, Router):
        raise router.refusal()
    attempts = Attempts(router, log_for(TRANSACTIONS, call.name))
    is_in_doubt = False
    unfinished: UnfinishedError | None = None
    try:
        while True:
            link = None
            try:
                async with asyncio.timeout(attempts.remaining + 1):
                    link = await attempts.link()
                    return await link.call(call, Committed)
            except TimeoutError:
                is_in_doubt |= link is not None
                raise attempts.give_up() from None
            except NewsreelError as error:
                # An error that ended the whole link was not this call's answer.
                is_in_doubt |= link is not None and (error is link.error or not _is_refusal(error))
                if isinstance(error, UnfinishedError):
                    unfinished = error
                await attempts.failed(error)
    except NewsreelError as error:
        if unfinished is not None:
            raise OutcomeUnknownError(
                "the transaction is committed, so do not run it again, but it does not show in "
                f"every journal yet. The brokers will finish it. The cause: {unfinished}",
                journal=unfinished.journal or call.parts[0].journal,
            ) from None
        if is_in_doubt:
            raise OutcomeUnknownError(
                "the transaction's commit was sent but never confirmed, so it will show in all of "
                f"its journals or in none. The cause: {error}",
                journal=call.parts[0].journal,
            ) from None
        raise


def _is_refusal(error: NewsreelError) -> bool:
    """Whether a broker gives this answer only before it records a decision."""
    return not isinstance(error, InDoubtError) and isinstance(
        error,
        UnavailableError
        | InvalidInputError
        | NotAllowedError
        | JournalNotFoundError
        | TableChangedError
        | HeadUnknownError
        | DamagedDataError
        | NewerFormatError
        | DiskError
        | StoreError,
    )

"""Checks a transaction's commit before it is decided, since afterwards nothing may refuse it."""

import hashlib
from collections.abc import Iterable

import msgspec

from newsreel.broker.broker import Broker
from newsreel.broker.context import Context
from newsreel.broker.coordination.committer import COMMITTER, LONE_COMMITTER
from newsreel.broker.coordination.transactions import Decided, Key
from newsreel.broker.scheduling import in_turns
from newsreel.broker.server.rights import Rights
from newsreel.model.errors import InvalidInputError, LimitExceededError, NotAllowedError
from newsreel.model.names import check_journal_name
from newsreel.model.spec import Flags
from newsreel.model.table import table_changed
from newsreel.model.transactions import MAX_ACK_BYTES, Committed, Idempotency, Part
from newsreel.store.codecs import decompress
from newsreel.wire import messages as wire


async def commit(broker: Broker, rights: Rights, call: wire.Commit) -> Committed:
    context, journals = broker.context, [part.journal for part in call.parts]
    await _check_sizes(call)
    await _check_rights(rights, journals)
    id = _hash((call.parts, call.acks, call.idempotency))
    kind = LONE_COMMITTER if _is_left_alone(context, call) else COMMITTER
    committer = await broker.coordinators.find(kind, call.name)
    if not committer.is_under_way(id):
        async for part in in_turns(call.parts):
            if _objection(context, part) is not None:
                # Another broker may have made the change a moment ago.
                await context.catch_up()
                context.require_spec(part.journal)
                if (error := _objection(context, part)) is not None:
                    raise error
    now, key, once = context.env.time(), None, call.idempotency
    if once is not None:
        key = Key(_name_of(context, once.key, journals), id, now, once.digest, once.answer)
    uncuttable = _uncuttable(context, rights, journals) if rights.narrow else ()
    outcome = await committer.commit(
        Decided(id, now, call.parts, call.acks, call.codec, uncuttable, key)
    )
    if isinstance(outcome, Key):
        return Committed(first=Idempotency(call.name, outcome.digest, outcome.answer))
    return outcome


async def recall(broker: Broker, rights: Rights, call: wire.Recall) -> Idempotency | None:
    await _check_rights(rights, call.journals)
    committer = await broker.coordinators.find(COMMITTER, call.key)
    async for name in in_turns(call.journals):
        await broker.context.find_spec(name)
    key = await committer.recall(_name_of(broker.context, call.key, call.journals))
    return None if key is None else Idempotency(call.key, key.digest, key.answer)


async def _check_rights(rights: Rights, journals: list[str]) -> None:
    async for name in in_turns(journals):
        check_journal_name(name)
        await rights.find(name, wire.Append)


async def _check_sizes(call: wire.Commit) -> None:
    left = sum(part.size for part in call.parts)
    is_valid = (
        left <= MAX_ACK_BYTES
        and len({part.journal for part in call.parts}) == len(call.parts)
        and all(part.size <= wire.MAX_INLINE_BYTES for part in call.parts if part.guard)
    )
    async for piece in in_turns(decompress(call.codec, [call.acks]) if is_valid else ()):
        if (left := left - len(piece)) < 0:
            break
    if left or not is_valid:
        raise InvalidInputError(
            f"a commit names each journal once, with the size of its ACKs, and those take at most "
            f"{MAX_ACK_BYTES} bytes together. Nothing was committed."
        )


def _is_left_alone(context: Context, call: wire.Commit) -> bool:
    """Whether its journals take appends on the cluster's last disk, which the usual logs do not.

    A retry may so be decided in both, which does no harm. A key has to stay in one.
    """
    specs = (context.spec(part.journal) for part in call.parts)
    if call.idempotency or not all(spec and spec.replication == 1 for spec in specs):
        return False
    members = (row.value for name, row in context.members.items() if context.is_healthy(name))
    return context.size.count > 1 and len({one.disk_id for one in members if not one.draining}) < 2


def _objection(context: Context, part: Part) -> Exception | None:
    spec, table = context.spec(part.journal), context.tables.of(part.journal)
    if spec is None or (part.partitioning and table and table.id != part.partitioning.id):
        return table_changed(part.journal)
    if spec.flags == Flags.O_RDONLY:
        return NotAllowedError(
            f"{part.journal!r} is read-only. Change `flags` in its spec to append to it."
        )
    if part.size > (limit := context.settings.staging.max_append):
        return LimitExceededError(
            f"the transaction's ACKs for {part.journal!r} take {part.size} bytes, and an append at "
            f"most {limit}. Raise the brokers' --max-append."
        )
    return None


def _uncuttable(context: Context, rights: Rights, journals: list[str]) -> tuple[str, ...]:
    tables = {name: record.name for name in journals if (record := context.tables.of(name))}
    covered = set(filter(rights.covers_table, set(tables.values())))
    return tuple(name for name in journals if tables.get(name) not in covered)


def _name_of(context: Context, key: str, journals: Iterable[str]) -> bytes:
    """Keys are apart for each table, so no token can take or learn one beyond its reach."""
    scope = {record.id if (record := context.tables.of(name)) else name for name in journals}
    return _hash((key, sorted(scope)))


def _hash(value: object) -> bytes:
    return hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=16).digest()

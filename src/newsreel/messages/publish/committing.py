"""A publisher's transaction at its coordinator, and what each outcome means for that publisher."""

import asyncio

from newsreel.client.acks import append_late_acks
from newsreel.client.journals import JournalClient
from newsreel.messages.publish.acks import decide, finish_cuts
from newsreel.messages.publish.outbox import Outbox
from newsreel.messages.publish.transaction import Transaction, never_committed
from newsreel.model.errors import (
    JournalNotFoundError,
    NewsreelError,
    OutcomeUnknownError,
    TableChangedError,
)
from newsreel.model.transactions import Idempotency

_TAKES_NO_MORE = "This publisher takes no more. Make a new one to go on."


async def coordinated_commit(
    client: JournalClient, transaction: Transaction, idempotency: Idempotency | None, outbox: Outbox
) -> Idempotency | None:
    """Its rows must be durable, and `outbox` must send nothing meanwhile."""
    acks, partitionings = transaction.acknowledgements(), transaction.partitionings()
    try:
        committed = await decide(client, acks, partitionings, transaction.uuid, idempotency)
    except (JournalNotFoundError, TableChangedError):
        transaction.is_outdated = True
        await _roll_back(client, transaction, outbox)
        return None
    except BaseException as error:
        if isinstance(error, NewsreelError) and not isinstance(error, OutcomeUnknownError):
            error.add_note("The transaction was rolled back.")
            await _roll_back(client, transaction, outbox)
        else:
            _stop(outbox, error, min(acks))
        raise
    if committed.first is not None:
        await _roll_back(client, transaction, outbox)
        return committed.first
    try:
        await finish_cuts(client, committed, partitionings)
        if gone := acks.keys() - committed.ends.keys():
            raise never_committed(min(gone))
    except BaseException as error:
        error.add_note("The rest of the transaction is committed.")
        _stop(outbox, error, min(acks))
        raise
    return None


async def _roll_back(client: JournalClient, transaction: Transaction, outbox: Outbox) -> None:
    """Past the outbox, where the next transaction's rows may be waiting."""
    transaction.is_rolled_back = not transaction.is_outdated
    try:
        await append_late_acks(client, transaction.acknowledgements(), transaction.partitionings())
    except NewsreelError as error:
        # Its producer's next ACK would commit these rows too.
        _stop(outbox, error, min(transaction.journals))


def _stop(outbox: Outbox, error: BaseException, journal: str) -> None:
    if isinstance(error, asyncio.CancelledError):
        error = OutcomeUnknownError(
            "the client was closed during a commit, so that transaction will show in all of its "
            "journals or in none.",
            journal=journal,
        )
    error.add_note(_TAKES_NO_MORE)
    outbox.stop(error)

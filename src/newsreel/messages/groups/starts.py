"""From a start as users give it to a group's progress."""

import time
from collections.abc import Sequence

from newsreel.client.journals import JournalClient, seek
from newsreel.messages.options import Start
from newsreel.messages.subscribe.order import last_cut
from newsreel.messages.subscribe.starts import resolve
from newsreel.model.errors import InvalidInputError, LimitExceededError
from newsreel.model.groups import MAX_HIDDEN, Progress
from newsreel.model.times import MICROS
from newsreel.model.values import Journal

# How far the brokers' clocks, or the one that the user looked at, may be from this one.
_SKEW_MICROS = 2_000_000


def table_of(journal: Journal) -> str:
    return journal.table.id if journal.table else ""


async def progress_at(
    client: JournalClient, journals: Sequence[Journal], start: Start, skip_gaps: bool = False
) -> dict[str, Progress]:
    positions = await resolve(client, journals, start, follow=False, skip_gaps=skip_gaps)
    found = {}
    for journal in journals:
        name, position = journal.name, positions[journal.name]
        if position.since > time.time() * MICROS + _SKEW_MICROS:
            raise InvalidInputError(
                "a group's place is a record's number, so it cannot be at a time that is yet to "
                "come. Give an earlier time, or 'head'."
            )
        if (number := position.next_number) is None:
            raise InvalidInputError(
                f"a group's place is a record's number, and {name!r} has none at offset "
                f"{position.offset}. Give a place that it has, and see that the brokers have its "
                "framing."
            )
        cuts = journal.table.cuts if journal.table else ()
        cut = last_cut(cuts, name, position.offset, bool(position.owed))
        if len(position.hidden) > MAX_HIDDEN:
            raise LimitExceededError(
                f"this place falls within more than {MAX_HIDDEN} transactions of {name!r}. Give "
                "another."
            )
        found[name] = Progress(number, table_of(journal), cut, tuple(position.hidden))
    return found


async def check_counted(client: JournalClient, journal: Journal) -> None:
    if (await seek(client, journal.name)).number is None:
        raise InvalidInputError(
            f"groups go by records' numbers, and {journal.name!r} has none, since the brokers lack "
            "its framing. Install it there, or subscribe with no group."
        )

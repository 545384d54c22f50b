"""What one broker leads at this moment: for the console, which asks every broker at once."""

from collections.abc import Iterator

import msgspec

from newsreel.broker.broker import Broker
from newsreel.broker.journal import JournalState

# Keeps an answer well inside one frame, whatever the names' lengths.
_MAX_ANSWER_BYTES = 4 << 20
_MAX_PROBLEM_CHARACTERS = 400


class Led(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A journal at its primary, or with no `head` at the broker that fails to become that.

    `problem` says why it refuses appends or cannot store them.
    """

    name: str
    head: int | None
    unstored: int
    problem: str


def led_journals(broker: Broker) -> Iterator[Led]:
    for journal in broker.journals.values():
        primary = journal.primary
        error = (
            primary.refusal or journal.upload_error if primary else journal.reconciler.chore.error
        )
        if primary or error:
            head = primary.spool.replica.known if primary else None
            problem = str(error)[:_MAX_PROBLEM_CHARACTERS] if error else ""
            yield Led(journal.name, head, spooled_bytes(journal), problem)


def report_activity(broker: Broker) -> list[Led]:
    found, size = [], 0
    for led in led_journals(broker):
        size += len(led.name.encode()) + len(led.problem.encode()) + 32
        if size > _MAX_ANSWER_BYTES:
            break
        found.append(led)
    return found


def spooled_bytes(journal: JournalState) -> int:
    return sum(spool.size for spool in journal.spools.values())

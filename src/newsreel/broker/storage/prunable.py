"""How far a journal may be pruned, by its records' times and its transactions."""

from newsreel.broker.journal import JournalState
from newsreel.model.fragment import LAST_OFFSET
from newsreel.model.times import MICROS
from newsreel.store.layout import DAY_SECONDS

# A transaction that began this long ago, and has no row beyond the limit, counts as abandoned.
_OPEN_SECONDS = DAY_SECONDS


async def end_of_older(journal: JournalState, before: float) -> tuple[int, float | None]:
    """Where the files end whose bytes are all older, and the time of the next one's last byte."""
    head = journal.source.known_end
    young = await journal.seeker.first_since(head, round(min(max(before, 0), LAST_OFFSET) * MICROS))
    return (head, None) if young is None else (young.begin, young.reached.time / MICROS)


async def sparing_transactions(journal: JournalState, end: int) -> int:
    """A file's end, or else the begin of the first transaction that may commit beyond it.

    Those that commit in between may lose their first rows, and readers then leave them out whole.
    To spare them too could keep everything, since a busy journal always has some open.
    """
    seeker, head = journal.seeker, journal.source.known_end
    states = (await seeker.indexer.reached(end)).tally.producers
    if not (begun := sorted((one for one in states if one.begin >= 0), key=lambda one: one.begin)):
        return end
    unchanged = set((await seeker.indexer.reached(max(head, end))).tally.producers)
    long_ago = int((journal.context.env.time() - _OPEN_SECONDS) * MICROS)
    recent = (await seeker.seek(head, time=long_ago)).offset
    return next((one.begin for one in begun if one.begin >= recent or one not in unchanged), end)

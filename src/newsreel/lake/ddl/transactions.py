"""Whether a table's files hold rows that only a read-committed reader may hide.

Also whether a CSV row's envelope lies where an engine would take it for a column.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table
from newsreel.formats.arrow.codec import decode_chunks
from newsreel.formats.csv.rows import ENVELOPE_MARK, field_count, has_envelope
from newsreel.formats.evolved import EvolvedFraming
from newsreel.formats.framing import CSV, Framing
from newsreel.formats.undecoded import Undecoded
from newsreel.formats.uuids import OUTSIDE_TXN
from newsreel.lake.ddl.layout import COPY_REMEDY, MisreadError
from newsreel.model.fragment import Fragment
from newsreel.model.table import TRANSACTIONAL_LABEL
from newsreel.model.units import format_size

SAMPLE_BYTES = 256 << 20

_HARM = "Its files keep acknowledgements and rolled-back rows, which would be read as data."


def check_labels(table: Table) -> None:
    if any(TRANSACTIONAL_LABEL in journal.spec.labels for journal in table.journals):
        raise MisreadError(f"it is labelled {TRANSACTIONAL_LABEL}. {_HARM} {COPY_REMEDY}")


def check_rows(
    client: BlockingJournalClient,
    table: Table,
    framing: Framing,
    budget: int | None,
    progress: Callable[..., None],
) -> list[str]:
    """Look for UUIDs in about `budget` bytes, or in all. Returns what the user should know."""
    fragments = [one for name in table.journal_names for one in client.fragments(name)]
    chosen = fragments if budget is None else sample(fragments, budget)
    notes = {}
    done, total = 0, _size(chosen)
    for fragment in chosen:
        for offset, flags in _stamps(client, fragment, framing):
            where = f"at offset {offset} of {fragment.journal!r}"
            if flags != OUTSIDE_TXN:
                raise MisreadError(f"it holds a transaction, {where}. {_HARM} {COPY_REMEDY}")
            if framing.content_type == CSV:
                raise MisreadError(f"a UUID shifts the columns of the row {where}. {COPY_REMEDY}")
            notes["stamped"] = "Rows carry UUIDs. Any that a publisher repeated will show twice."
        done += fragment.end - fragment.begin
        progress(completed=done, total=total)
    # Such a row would be misread silently, so no sample will do.
    if framing.content_type == CSV:
        for fragment in fragments if _may_have_grown(table) else chosen:
            _check_envelopes(client, fragment, framing)
    if len(chosen) < len(fragments):
        notes["sampled"] = (
            f"Only {format_size(total)} of {format_size(_size(fragments))} was searched for "
            "transactions. Add --scan-all to search the rest."
        )
    if unstored := _size([one for one in fragments if not one.stored]):
        notes["unstored"] = f"The newest {format_size(unstored)} will show once it is stored."
    return list(notes.values())


def sample(fragments: Sequence[Fragment], budget: int) -> list[Fragment]:
    """Each journal's first and last fragments, and others spread evenly between them."""
    total = _size(fragments)
    step = max(1, -(-total // budget))
    first = {one.journal: one for one in reversed(fragments)}
    last = {one.journal: one for one in fragments}
    return [
        one
        for place, one in enumerate(fragments)
        if place % step == 0 or one in (first[one.journal], last[one.journal])
    ]


def _size(fragments: Sequence[Fragment]) -> int:
    return sum(fragment.end - fragment.begin for fragment in fragments)


def _may_have_grown(table: Table) -> bool:
    record = table.record
    return (
        not (record and record.id) or record.inherited or record.columns[-1].versions[0].since > 1
    )


def _check_envelopes(client: BlockingJournalClient, fragment: Fragment, framing: Framing) -> None:
    width = len(framing.slots if isinstance(framing, EvolvedFraming) else framing.schema or ())
    left = Undecoded(fragment.journal, fragment.begin)
    with contextlib.closing(client.read(left.journal, left.offset, end=fragment.end)) as chunks:
        for chunk in chunks:
            left = left.plus(framing, chunk.data)
            ends = [0, *framing.split(left.data)] if left.may_have_records else [0]
            for begin, end in pairwise(ends) if ENVELOPE_MARK in left.data else ():
                frame = left.data[begin:end]
                if has_envelope(frame) and field_count(frame) < width:
                    raise MisreadError(
                        f"the key or headers of the row at offset {left.offset + begin} of "
                        f"{left.journal!r} lie in the place of a column that was added later. "
                        f"{COPY_REMEDY}"
                    )
            left = left.after(left.offset + ends[-1])


def _stamps(
    client: BlockingJournalClient, fragment: Fragment, framing: Framing
) -> Iterator[tuple[int, int]]:
    """The offset and flags of a block's most telling UUID, for each block that has any."""
    name, begin = fragment.journal, fragment.begin
    with contextlib.closing(client.read(name, begin, end=fragment.end)) as chunks:
        pieces = (chunk.data for chunk in chunks)
        for rows in decode_chunks(framing, pieces, journal=name, offset=begin, columns=[]):
            stamped = rows.clocks.nonzero()[0]
            if len(stamped):
                place = stamped[(rows.flags[stamped] != OUTSIDE_TXN).argmax()]
                yield int(rows.offsets[place]), int(rows.flags[place])

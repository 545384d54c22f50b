"""What becomes of a spool once its epoch is over: upload, claim, wait or delete. No I/O."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from newsreel.model.epoch import LOST, EpochRecord, Gap, Span
from newsreel.model.gaps import Range, intersect, pruned_ranges, subtract

# The parts of a range that the store lacks, by a listing made after the record was read.
Missing = Callable[[int, int], list[Range]]


@dataclass(frozen=True)
class Upload:
    """Store these ranges, one file each, and then `finish` the span."""

    ranges: list[Range]


@dataclass(frozen=True)
class Disown:
    """This member lacks some of the span, and must `disown` it."""


@dataclass(frozen=True)
class Claim:
    """The spool has committed bytes that nobody is to upload: `claim` them."""

    ranges: list[Range]


@dataclass(frozen=True)
class Keep:
    """Others are to upload these bytes, and until they have, this copy may be needed."""


@dataclass(frozen=True)
class Delete:
    pass


def is_over(record: EpochRecord, epoch: str, number: int) -> bool:
    """A higher number is a proposal that may yet win, or an epoch that the keyspace has lost."""
    return epoch != record.id and number <= record.number


def settle_span(
    record: EpochRecord, span: Span, files: Sequence[Range], missing: Missing
) -> Upload | Disown:
    """For one of the span's members, whose spool has these files.

    Members cut their files alike, so two that upload at once write the same names.
    """
    needed = subtract(missing(span.begin, span.end), pruned_ranges(record.gaps))
    if subtract(needed, files):
        return Disown()
    return Upload([part for file in files for part in intersect(needed, file)])


def settle_spool(
    record: EpochRecord, epoch: str, files: Sequence[Range], known: int, missing: Missing
) -> Claim | Keep | Delete:
    """For a spool whose epoch is over, and which no span names."""
    # Nothing else has used the offsets of its own span or of a range given up, so its tail counts.
    named: list[Gap | Span] = [*record.gaps, *record.unstored]
    trusted = max([known, *(one.end for one in named if one.epoch == epoch)])
    held = intersect(files, (0, min(trusted, record.start)))
    unstored = [part for begin, end in held for part in missing(begin, end)]
    unstored = subtract(unstored, pruned_ranges(record.gaps))
    if not unstored:
        return Delete()
    unclaimed = subtract(unstored, [(span.begin, span.end) for span in record.unstored])
    return Claim(unclaimed) if unclaimed else Keep()


def is_named(record: EpochRecord, span: Span) -> bool:
    """Whether the record has these bytes as a span, whoever its members are."""
    return any(_same(one, span) for one in record.unstored)


def finish(record: EpochRecord, span: Span) -> EpochRecord:
    return replace(record, unstored=tuple(s for s in record.unstored if not _same(s, span)))


def lose_copy(record: EpochRecord, span: Span) -> EpochRecord:
    """The store has lost it, so the span's member must upload from its spool after all."""
    spans = (replace(one, copy=None) if _same(one, span) else one for one in record.unstored)
    return replace(record, unstored=tuple(spans))


def disown(record: EpochRecord, span: Span, members: Iterable[str]) -> EpochRecord:
    """Take members off a span. With none left, it is lost unless a spool turns up."""
    leaving = set(members)
    spans, gaps = [], record.gaps
    for one in record.unstored:
        if _same(one, span):
            one = replace(one, members=tuple(m for m in one.members if m not in leaving))
        if one.members:
            spans.append(one)
        else:
            gaps += (Gap(one.begin, one.end, LOST, one.epoch),)
    return replace(record, unstored=tuple(spans), gaps=gaps)


def claim(record: EpochRecord, epoch: str, member: str, ranges: Iterable[Range]) -> EpochRecord:
    """It holds only if written over the very record that `settle_spool` was given."""
    spans = tuple(Span(epoch, (member,), begin, end) for begin, end in ranges)
    return replace(record, unstored=record.unstored + spans)


def _same(one: Span, other: Span) -> bool:
    return (one.epoch, one.begin, one.end) == (other.epoch, other.begin, other.end)

"""Arithmetic on ranges of offsets, and the gaps that a reader meets."""

from collections.abc import Iterable

from newsreel.model.epoch import LOST, PRUNED, EpochRecord, Gap
from newsreel.model.errors import GapError

Range = tuple[int, int]


def intersect(ranges: Iterable[Range], bounds: Range) -> list[Range]:
    cut = ((max(begin, bounds[0]), min(end, bounds[1])) for begin, end in ranges)
    return [(begin, end) for begin, end in cut if begin < end]


def subtract(ranges: Iterable[Range], holes: Iterable[Range]) -> list[Range]:
    left = list(ranges)
    for hole_begin, hole_end in holes:
        if hole_begin < hole_end:
            sides = (((b, min(e, hole_begin)), (max(b, hole_end), e)) for b, e in left)
            left = [(begin, end) for pair in sides for begin, end in pair if begin < end]
    return left


def join(ranges: Iterable[Range]) -> list[Range]:
    """In order, with those that touch made one."""
    joined: list[Range] = []
    for begin, end in sorted(ranges):
        if joined and begin <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((begin, end))
    return joined


def pruned_ranges(gaps: Iterable[Gap]) -> list[Range]:
    return [(gap.begin, gap.end) for gap in gaps if gap.reason == PRUNED]


def first_unpruned(gaps: Iterable[Gap]) -> int:
    return max((end for begin, end in pruned_ranges(gaps) if not begin), default=0)


def may_have_bytes(record: EpochRecord) -> bool:
    """An open journal may always have some beyond all that was pruned."""
    unpruned = record.start and subtract([(0, record.start)], pruned_ranges(record.gaps))
    return bool(record.members or unpruned)


def with_pruned(gaps: tuple[Gap, ...], ranges: Iterable[Range]) -> tuple[Gap, ...]:
    """Pruned gaps that touch are joined, so that a record does not grow with each pruning."""
    joined = join([*pruned_ranges(gaps), *ranges])
    lost = (gap for gap in gaps if subtract([(gap.begin, gap.end)], joined))
    return (*(Gap(begin, end, PRUNED) for begin, end in joined), *lost)


def gap_error(journal: str, gaps: Iterable[Gap], begin: int, next_present: int) -> GapError:
    """For a reader at `begin`, where nothing is to be found before `next_present`."""
    pruned = pruned_ranges(gaps)
    end = min([next_present, *(edge for one in pruned for edge in one if edge > begin)])
    reason = PRUNED if intersect(pruned, (begin, end)) else LOST
    cause = "were pruned" if reason == PRUNED else "are lost: no broker or store of it has them"
    return GapError(
        f"offsets {begin} to {end} of {journal!r} {cause}. "
        f"Read on from {end}, or ask to skip gaps.",
        journal=journal,
        begin=begin,
        end=end,
        reason=reason,
    )

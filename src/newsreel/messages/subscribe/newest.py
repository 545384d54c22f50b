"""Where the newest records of several journals begin, by a search over their times.

It goes by records' counts, since their numbers jump where bytes were lost.
"""

import asyncio
from collections.abc import Mapping

from newsreel.client.journals import JournalClient, seek
from newsreel.records.marks import Mark


async def newest(
    client: JournalClient, heads: Mapping[str, Mark], count: int
) -> dict[str, tuple[Mark, int]]:
    """Each journal's first record among the `count` newest before the heads: its mark and number.

    Records of equal time are in order of their journals' names. Each round of the search about
    halves what is in doubt, for one seek a journal. A number is below its mark's if some of the
    newest are gone.
    """
    names = sorted(heads)
    found: dict[tuple[str, int], tuple[Mark, int]] = {}
    seen = {name: [heads[name]] for name in names}

    async def find(name: str, place: int) -> tuple[Mark, int]:
        if (name, place) not in found:
            found[name, place] = await _record_at(client, name, heads[name], place)
            seen[name].append(found[name, place][0])
        return found[name, place]

    async def earliest(name: str) -> int:
        place = max(0, heads[name].count - count)
        return min(max(place, (await find(name, place))[0].count), heads[name].count)

    async def at_time(name: str, time: int) -> Mark:
        for mark in seen[name]:
            if mark.last_time < time and (time <= mark.time or mark is heads[name]):
                return mark
        seen[name].append(mark := await seek(client, name, time=time))
        return mark

    async def split(time: int) -> dict[str, int]:
        doubtful = [name for name in names if low[name] < high[name]]
        marks = await asyncio.gather(*(at_time(name, time) for name in doubtful))
        pairs = zip(doubtful, marks, strict=True)
        return high | {name: min(max(mark.count, low[name]), high[name]) for name, mark in pairs}

    def size(starts: Mapping[str, int]) -> int:
        return sum(high[name] - starts[name] for name in names)

    # Those from `high` on are taken, those before `low` are not, and `left` more are wanted.
    low = dict(zip(names, await asyncio.gather(*map(earliest, names)), strict=True))
    high, left = {name: heads[name].count for name in names}, count
    while size(low) > left and sum(low[name] < high[name] for name in names) > 1:
        name = _middle(heads, low, high)
        middle = (await find(name, place := (low[name] + high[name]) // 2))[0]
        if middle.count > place:
            low[name] = min(middle.count, high[name])  # It is gone, and has no time to go by.
            continue
        starts = await split(time := middle.time)
        is_oldest = starts == low
        if is_oldest:
            starts = await split(time + 1)
        if starts in (low, high) and size(starts) > left:
            break  # The journals were pruned meanwhile.
        if size(starts) > left:
            low = starts
            continue
        is_over = is_oldest or starts == high
        left, high = left - size(starts), starts
        if is_over:
            break  # All that are in doubt have one time.
        low = {name: max(low[name], high[name] - left) for name in names}
    for name in reversed(names):
        taken = min(left, high[name] - low[name])
        high[name], left = high[name] - taken, left - taken
    chosen = await asyncio.gather(*(find(name, high[name]) for name in names))
    firsts = dict(zip(names, chosen, strict=True))
    oldest = 0 if left else min((mark.time for mark, _ in chosen if mark.time), default=0)

    async def or_gone(name: str) -> tuple[Mark, int]:
        """To the search, records that are gone seem older than they were."""
        mark, place = firsts[name][0], high[name] - 1
        if mark.count <= high[name]:
            if place < 0 or mark.last_time < oldest or not count:
                return firsts[name]
            mark = (await find(name, place))[0]
            if mark.count <= place or mark.last_time < oldest:
                return firsts[name]
        return mark, (mark.number or 0) - 1

    return dict(zip(names, await asyncio.gather(*map(or_gone, names)), strict=True))


async def _record_at(client: JournalClient, name: str, head: Mark, place: int) -> tuple[Mark, int]:
    """The record that so many come before or, if that is pruned, the first that is not."""
    mark, number = head, place
    while place < head.count:
        mark = await seek(client, name, number=number)
        jumped = place + (mark.number or 0) - mark.count
        if mark.count > place or jumped <= number:
            break
        number = jumped
    return mark, max(number, mark.number or 0)


def _middle(heads: Mapping[str, Mark], low: Mapping[str, int], high: Mapping[str, int]) -> str:
    """The journal of the middle record in doubt, were the journals written one after another."""
    left = sum(high[name] - low[name] for name in heads) // 2
    for name in sorted(heads, key=lambda name: heads[name].last_time):
        if (left := left - (high[name] - low[name])) < 0:
            break
    return name

import asyncio
import random

import pytest

from newsreel.gateway.console.records.paging import Batch, Place, walk
from newsreel.records.marks import Mark


class Partition:
    """Records with many equal times. Its oldest may be pruned, and its numbers may jump."""

    def __init__(self, name, chance):
        self.name, self.places = name, []
        self._pruned = number = chance.choice([0, 0, 17])
        time = 1
        for _ in range(chance.choice([0, 3, 120])):
            time += chance.choice([0, 0, 0, 1, 9])
            if chance.random() < 0.02:
                number, time = number + (1 << 40), time + 1
            self.places.append(Place(time, name, number))
            number += 1
        self._end = number
        self.head = self._mark(len(self.places))

    async def seek(self, *, number=None, time=None):
        field, least = ("time", time) if number is None else ("number", number)
        return self._mark(sum(getattr(place, field) < least for place in self.places))

    async def read(self, mark, first, stop):
        batch = Batch(self.name)
        for place in self.places:
            if first <= place.number < stop:
                batch.add(place.time, place.number, place if is_wanted(place) else None)
        return batch

    def _mark(self, index):
        time, _, number = self.places[index] if index < len(self.places) else (0, "", self._end)
        last_time = self.places[index - 1].time if index else 0
        return Mark(index, number, self._pruned + index, time, last_time, [])


def is_wanted(place):
    return place.number % 3 > 0


@pytest.mark.parametrize("back", [True, False])
@pytest.mark.parametrize("seconds", [60, -1], ids=["in time", "out of time"])
def test_pages_join_up_into_all_records_in_order(back, seconds):
    async def check(chance):
        partitions = [Partition(name, chance) for name in "abcd"[: chance.randint(1, 4)]]
        every = sorted(place for one in partitions for place in one.places)
        start = chance.choice([Place(chance.randrange(300), "", 0), *every[40:41], *[None] * back])
        ahead = [place for place in every if (start is None or place < start) == back]
        rows, found, examined = chance.choice([1, 7, 50]), [], 0
        for _ in range(1000):
            how = {"rows": rows, "seconds": seconds, "is_search": chance.random() < 0.2}
            page = await walk(partitions, start, back=back, **how)
            assert len(page.found) <= rows
            assert seconds < 0 or len(page.found) == rows or page.onward is None
            found += (one.row for one in page.found)
            examined += page.examined
            if (start := page.onward) is None:
                break
        assert start is None
        assert found == sorted(filter(is_wanted, ahead), reverse=back)
        assert examined == len(ahead)

    async def check_all():
        for seed in range(60):
            await check(random.Random(seed))

    asyncio.run(check_all())

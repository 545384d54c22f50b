"""The search for the newest records, against a sort, where many have the same time."""

import asyncio
import random
from bisect import bisect_left

from newsreel.messages.subscribe import newest
from newsreel.records.marks import Mark


class Journal:
    """Its first records are pruned, perhaps some others are `gone`, and its numbers jump once."""

    def __init__(self, chance):
        size, latest = chance.choice([0, 1, 5, 60]), chance.choice([1, 3, 1000])
        self.times = sorted(chance.randint(1, latest) for _ in range(size))
        self.first, jump = chance.choice([0, chance.randint(0, size)]), chance.randint(0, 2 * size)
        self.gone = range(0)
        if self.first < size - 2 and chance.random() < 0.2:
            self.gone = range(*sorted(chance.sample(range(self.first + 1, size + 1), 2)))
        self.numbers = [place + 500 * (place > jump) for place in range(size + 1)]

    def mark(self, number=None, time=None):
        place = len(self.times)
        if number is not None:
            place = min(place, bisect_left(self.numbers, number))
        elif time is not None:
            place = bisect_left(self.times, time)
        place = self.gone.stop if place in self.gone else place
        place, times = max(place, self.first), [0, *self.times, 0]
        return Mark(place, self.numbers[place], place, times[place + 1], times[place], [])


def test_ties_go_by_journal_and_number(monkeypatch):
    async def seek(journals, name, **target):
        return journals[name].mark(**target)

    async def check(seed):
        chance = random.Random(seed)
        journals = {name: Journal(chance) for name in "abcde"[: chance.randint(1, 5)]}
        kept = sorted(
            (one.times[place], name, one.numbers[place])
            for name, one in journals.items()
            for place in range(one.first, len(one.times))
        )
        count, heads = chance.randint(0, len(kept) + 2), {n: j.mark() for n, j in journals.items()}
        firsts = await newest.newest(journals, heads, count)
        wanted = kept[max(0, len(kept) - count) :]
        gone = {(name, one.numbers[at]) for name, one in journals.items() for at in one.gone}
        is_told = any(
            at < m.number and m.count > journals[n].first for n, (m, at) in firsts.items()
        )
        if is_told or any(number >= firsts[name][1] for name, number in gone):
            assert any(time >= wanted[0][0] and (name, at) in gone for time, name, at in kept), seed
            return
        found = [(time, name, number) for time, name, number in kept if number >= firsts[name][1]]
        assert found == wanted, seed

    async def check_all():
        for seed in range(2000):
            await check(seed)

    monkeypatch.setattr(newest, "seek", seek)
    asyncio.run(check_all())

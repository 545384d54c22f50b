"""The least state machine that shows what a coordinator keeps."""

import msgspec

from newsreel.broker.coordination.coordinators import Kind


class Add(msgspec.Struct, array_like=True):
    name: str
    amount: int


class Tally:
    def __init__(self):
        self.sums = {}

    def apply(self, entry):
        self.sums[entry.name] = self.sums.get(entry.name, 0) + entry.amount

    def snapshot(self):
        return [Add(*one) for one in self.sums.items()]

    @property
    def has_duties(self):
        return self.sums.get("owed", 0) > 0


class Teller:
    def __init__(self, term):
        self.term = term

    def tick(self):
        pass

    async def add(self, name, amount=1):
        self.term.record(Add(name, amount))
        total = self.term.machine.sums[name]
        await self.term.commit()
        return total


TALLY = Kind("tally", Add, Tally, Teller)

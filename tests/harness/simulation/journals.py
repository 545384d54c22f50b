"""One journal of a run: its spec, its users, and its audit once the faults are over."""

import asyncio

from newsreel.cluster.allocator import Assignment
from newsreel.cluster.keyspace.base import Delete
from newsreel.model import envelope
from newsreel.model.errors import HeadUnknownError, NewsreelError
from tests.harness.simulation.history import History
from tests.harness.simulation.users import User


class Journal:
    def __init__(self, world, name, writers):
        self.name = name
        self.spec = None
        self.history = History(world, name)
        self.operator = User(world, self, f"{name}.operator", timeout=5)
        self.writers = [
            User(world, self, f"{name}w{number}", timeout=world.random.choice((0.3, 30, 30)))
            for number in range(writers)
        ]
        follows = world.scheduler.chance(0.25)
        self.tail = User(world, self, f"{name}.tail", timeout=30) if follows else None
        self._world = world
        self._route_key = f"assignments/brokers/{name}"

    @property
    def route(self):
        entry = self._world.keyspace.entries.get(self._route_key)
        return envelope.decode(entry.value, Assignment).members if entry else ()

    def apply(self, spec):
        self.spec = spec
        self._world.put(f"journals/{self.name}", spec)

    def delete_for_a_while(self):
        world = self._world
        world.keyspace.transact({}, [Delete(f"journals/{self.name}")])
        world.scheduler.after(world.duration(), lambda: self.apply(self.spec))

    def shuffle(self):
        """Move it for no reason, as only an operator would. The allocator may move it back."""
        world = self._world
        live = [member.id for member in world.members() if not member.draining]
        route = tuple(world.random.sample(live, min(len(live), len(self.route))))
        if route and route != self.route:
            world.put(self._route_key, Assignment(route))
        return route

    async def resume(self):
        """Every user gets on again."""
        operator, wait_for = self.operator, self._world.wait_for
        await self._insist("an append", operator, operator.append_one)
        await wait_for("writers", lambda: not any(w.unanswered for w in self.writers))
        for writer in self.writers:
            await self._insist(f"an append of {writer.name}", writer, writer.append_one)

    async def audit(self):
        world, operator, history = self._world, self.operator, self.history
        await self._insist("the head", operator, operator.check_head)
        end = history.acknowledged_end
        await world.wait_for("the tail", lambda: not self.tail or self.tail.offset >= end)
        while history.record.members or not self._at_rest():
            await self._insist("closing", operator, operator.suspend)
            await world.wait_for(
                "spools and spans to go", lambda: self._at_rest() or history.record.members
            )
        await world.wait_for("late uploads", lambda: world.scheduler.now > world.store.last_landing)
        await self._insist("the head", operator, operator.check_head)
        for _ in range(2):
            await self._insist("a seek", operator, operator.seek)
        history.check_at_rest(await self._insist("a read", operator, operator.read))

    def _at_rest(self):
        machines = self._world.machines
        busy = any(not machine.up or self.history.spools_on(machine.disk) for machine in machines)
        return not (busy or self.history.record.unstored)

    async def _insist(self, what, user, request):
        """Repeat a request until it works, resetting the head only if it says that it must."""
        world = self._world
        while True:
            world.stage = f"{what} of {self.name}"
            try:
                return await world.ask(user, request)
            except HeadUnknownError as error:
                if not getattr(error, "transient", False):
                    await self._reset_head()
            except NewsreelError as error:
                world.scheduler.say(f"{world.stage} fails: {error}")
            await asyncio.sleep(0.1)

    async def _reset_head(self):
        epoch = self.history.record.id
        try:
            await self._world.ask(self.operator, self.operator.reset_head)
        except NewsreelError as error:
            self._world.scheduler.say(f"reset-head fails: {error}")
        self.history.check_reset_was_needed(epoch)

"""Connections between processes: ordered, like TCP, but slow, silent or broken at will."""

import asyncio
import collections
import errno

from newsreel.wire import messages as wire

# Repeats of an append come from the client's own retries. These are repeated by the network.
_REPEATABLE_TAGS = {
    kind.__struct_config__.tag for kind in (wire.Replicate, wire.Held, wire.Stored, wire.Withdraw)
}
_TAG_AT = 5


class Network:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.listeners = {}
        self.repeat_rate = 0.0
        # The time until which nothing passes from one host to another.
        self.blocked = collections.defaultdict(float)
        # The same for the connections that one host makes to another.
        self.firewalled = collections.defaultdict(float)
        self._ends = []

    def open_ends(self):
        self._ends = [end for end in self._ends if not end.closed]
        return self._ends

    async def connect(self, caller, protocol_factory, host):
        scheduler = self.scheduler
        way, back = (caller.name, host), (host, caller.name)
        until = max(self.blocked[way], self.blocked[back], self.firewalled[way])
        wait = max(0, until - scheduler.now)
        await asyncio.sleep(wait + scheduler.latency())
        server, accept = self.listeners.get(host, (None, None))
        if server is None or not server.alive:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        near, far = End(self, caller, protocol_factory()), End(self, server, accept())
        near.peer, far.peer = far, near
        near.way = far.way = way
        self._ends += (near, far)
        server.call_soon(far.protocol.connection_made, far)
        near.protocol.connection_made(near)
        return near, near.protocol


class End(asyncio.Transport):
    """One end of a connection."""

    def __init__(self, network, process, protocol):
        super().__init__({"socket": self})
        self.process = process
        self.protocol = protocol
        self.peer = self.way = None
        self.closed = False
        # Once a frame is lost, so are all behind it.
        self.losing = False
        # What is sent from here arrives no sooner than this.
        self.arrival = 0.0
        self._network = network
        self._scheduler = network.scheduler
        self._in_flight = collections.deque()
        process.on_death.append(self._died)

    def __str__(self):
        return f"{self.process.name} to {self.peer.process.name}"

    def write(self, data):
        self.process.act()
        if self.closed:
            return
        if self.losing:
            self._scheduler.counts["fault: message lost"] += 1
            return
        self._send(bytes(data))
        rate = self._network.repeat_rate
        if rate and data[_TAG_AT] in _REPEATABLE_TAGS and self._scheduler.chance(rate):
            self._scheduler.note("fault: message repeated", str(self))
            self._send(bytes(data))

    def abort(self):
        """What was sent may still arrive, long after this end has given up on it."""
        if not self.closed:
            self.closed = True
            self.process.call_soon(self.protocol.connection_lost, None)
            self._send(None)

    close = abort

    def lose_in_flight(self):
        self.losing = True
        self._scheduler.counts["fault: message lost"] += sum(map(bool, self._in_flight))
        self._in_flight = collections.deque(data and b"" for data in self._in_flight)

    def is_closing(self):
        return self.closed

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def pause_reading(self):
        """What arrives all the same waits in the connection's own queue."""

    def resume_reading(self):
        pass

    def setsockopt(self, *_):
        pass

    def _died(self):
        if not self.closed and self._scheduler.chance(0.5):
            self.lose_in_flight()
        self.abort()

    def _send(self, data):
        scheduler, receiver = self._scheduler, self.peer.process
        blocked = self._network.blocked[self.process.name, receiver.name]
        blocked = max(blocked, self._network.firewalled[self.way])
        self.arrival = max(self.arrival, blocked, scheduler.now + scheduler.latency())
        self._in_flight.append(data)
        receiver.call_at(self.arrival, self._arrive)

    def _arrive(self):
        data = self._in_flight.popleft()
        if data is None:
            self.peer.abort()
        elif data and not self.peer.closed:
            self.peer.protocol.data_received(data)

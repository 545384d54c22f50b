"""Why a journal takes no appends, for any broker to show."""

from collections.abc import Mapping

from newsreel.broker.context import Context
from newsreel.broker.hosted_journal import HostedJournal
from newsreel.broker.scheduling import Chore, in_turns
from newsreel.cluster.keyspace.base import MAX_TRANSACTION_OPERATIONS, Delete, Put
from newsreel.model import envelope

_MAX_REASON_CHARACTERS = 600


class Stalls:
    """Most reasons show in the keyspace. A primary adds those that only it sees, on its lease."""

    def __init__(self, context: Context) -> None:
        # Of the journals in use that this broker is to lead.
        self.count = 0
        self._context = context
        self._table = context.mirror.key_range("stalls/", str)
        self._suspected: Mapping[str, str] = {}
        self._own: dict[str, str] = {}
        self.chore = Chore(context.env, lambda _: None, self._publish, lambda: None, 5.0)

    def reason(self, name: str) -> str:
        """Empty if the journal is not stalled."""
        row = self._table.get(name)
        return self._plain_reason(name) or self._own.get(name) or (row.value if row else "")

    async def review(self, journals: list[HostedJournal]) -> None:
        """A reason that only this broker sees counts once the last review saw one too."""
        context, plain, reasons = self._context, 0, {}
        async for journal in in_turns(journals):
            if context.route(journal.name)[:1] != (context.id,):
                continue
            if self._plain_reason(journal.name):
                plain += 1
            elif reason := journal.stall:
                reasons[journal.name] = reason[:_MAX_REASON_CHARACTERS]
        self._own = {name: why for name, why in reasons.items() if name in self._suspected}
        self.count = plain + len(self._own)
        self._suspected = reasons
        if self._own or self._table:
            self.chore.wake()

    def _plain_reason(self, name: str) -> str:
        context = self._context
        spec, record, route = context.spec(name), context.record(name), context.route(name)
        if spec is None or not route or context.is_mounted(name):
            return ""
        for member in (*record.members, *route):
            if sickness := context.sickness(member):
                return sickness
        if shortage := context.size.shortage(spec, sum(map(context.is_live, route))):
            return str(shortage)
        if gone := [member for member in record.members if not context.is_live(member)]:
            if len(gone) < len(record.members):
                return f"its replica on {', '.join(gone)} has left, and is not replaced yet."
            return f"its newest bytes are on brokers that have left ({', '.join(gone)})."
        return ""

    async def _publish(self) -> None:
        table, mirror = self._table, self._context.mirror
        while lease := self._context.membership.lease:
            ours = {name: row.value for name, row in table.items() if row.lease == lease}
            operations: list[Put | Delete] = [
                Put(table.key(name), envelope.encode(reason), lease)
                for name, reason in self._own.items()
                if name not in table.entries or ours.get(name, reason) != reason
            ]
            operations += (Delete(table.key(name)) for name in ours if name not in self._own)
            if not operations:
                return
            some = operations[:MAX_TRANSACTION_OPERATIONS]
            await mirror.reach(await mirror.keyspace.transact({}, some) or 0)

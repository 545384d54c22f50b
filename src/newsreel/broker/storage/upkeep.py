"""Work on the stores that no request asks for: notes beside the data, and retention."""

import asyncio

from newsreel.broker.broker import Broker
from newsreel.broker.storage.note_writer import NoteWriter
from newsreel.broker.storage.retention import Retention


class Upkeep:
    def __init__(self, broker: Broker) -> None:
        self._notes = NoteWriter(broker)
        self._retention = Retention(broker)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._notes.run())
            tasks.create_task(self._retention.run())

    async def finish(self, seconds: float) -> None:
        await self._notes.finish(seconds)

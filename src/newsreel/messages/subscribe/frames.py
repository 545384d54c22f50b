"""A journal's frames with their UUIDs, for finding a place that no seek can name."""

import contextlib
from collections.abc import AsyncGenerator

from newsreel.client.journals import JournalClient
from newsreel.client.tables import framing_of
from newsreel.messages.subscribe.assembler import Assembler
from newsreel.messages.subscribe.blocks import MessageBlocks
from newsreel.model.values import Journal
from newsreel.records.sequencer import Stamps


async def stamps_of(
    client: JournalClient, journal: Journal, begin: int, end: int | None, follow: bool = False
) -> AsyncGenerator[Stamps]:
    """Of every frame but the blank ones. Those with no UUID have a clock of 0."""
    assembler = Assembler(MessageBlocks(journal.name, framing_of(journal), lambda _: None), begin)
    async with contextlib.aclosing(
        client.read(journal.name, begin, end=end, follow=follow)
    ) as read:
        async for chunk in read:
            block = assembler.add(chunk)
            zeros = bytes(len(block.items))
            offsets = assembler.blocks.offsets(block.items)
            yield block.stamps or Stamps(zeros, zeros, zeros, offsets, zeros)

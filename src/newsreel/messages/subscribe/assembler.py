"""From a journal's chunks to its decoded frames."""

from collections.abc import Iterator

from msgspec.structs import replace

from newsreel.formats.undecoded import Undecoded, unfinished_error
from newsreel.messages.subscribe.blocks import Block, Blocks
from newsreel.model.values import Chunk

# Values decoded from this much are still in the processor's cache when they are handed over.
_PIECE_BYTES = 48 << 10


class Assembler:
    """Joins chunks, which may be cut anywhere, into blocks of whole frames."""

    def __init__(self, blocks: Blocks, offset: int) -> None:
        self.offset = offset
        self.blocks = blocks
        self._left = Undecoded(blocks.journal, offset)

    @property
    def end(self) -> int:
        return self._left.end

    def pieces(self, chunk: Chunk) -> Iterator[Chunk]:
        begin = 0
        while begin < len(chunk.data):
            # A record that is not whole yet is scanned again with each piece, so pieces grow.
            end = begin + max(_PIECE_BYTES, chunk.offset + begin - self.offset)
            yield replace(chunk, offset=chunk.offset + begin, data=chunk.data[begin:end])
            begin = end

    def add(self, chunk: Chunk | None, only_if_readable: bool = False) -> Block:
        """None is the end of the input."""
        blocks, left = self.blocks, self._left
        if chunk is not None and chunk.offset != left.end:
            # A gap was skipped, and with it the rest of any frame that it cut.
            left = Undecoded(blocks.journal, chunk.offset)
        left = left.finished() if chunk is None else left.plus(blocks.framing, chunk.data)
        if not left.may_have_records:
            large = left.passing
            if large is not None and blocks.on_bad is None:
                # Its end may never come.
                raise unfinished_error(blocks.journal, large.offset, large.start)
            self._left, self.offset = left, (large or left).offset
            return Block([], None, self.offset, True)
        block = blocks.decode(left, final=chunk is None)
        if block.readable or not only_if_readable:
            self._left, self.offset = left.after(block.end), block.end
        return block

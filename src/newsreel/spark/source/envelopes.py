"""Records' keys and headers as columns. They are found as for a subscription, a row at a time."""

from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa

from newsreel.formats.framing import Framing
from newsreel.formats.keys.row_keys import RowKeys, Span
from newsreel.formats.undecoded import Undecoded
from newsreel.messages.subscribe.blocks import MessageBlocks
from newsreel.spark.schemas import HEADERS_COLUMN, KEY_COLUMN

_HEADERS = pa.list_(pa.struct([("key", pa.string()), ("value", pa.binary())]))


def envelope_columns(
    framing: Framing, spans: list[Span], block: Undecoded, offsets: Sequence[int]
) -> dict[str, Any]:
    """Of the block's records at these offsets."""
    blocks = MessageBlocks(block.journal, framing, None)
    blocks.row_keys = RowKeys(spans, framing) if spans else None
    found = {message.offset: message for message in blocks.decode(block, True).items}
    messages = [found[offset] for offset in offsets]
    headers = ([(name, _bytes(value)) for name, value in one.headers.items()] for one in messages)
    return {
        KEY_COLUMN: pa.array((_bytes(_text(one.key)) for one in messages), pa.string()),
        HEADERS_COLUMN: pa.array(headers, _HEADERS),
    }


def _text(key: Any) -> str | None:
    """As JSON spells it, but with no quotes around the whole."""
    plain = msgspec.to_builtins(key)
    return plain if plain is None or isinstance(plain, str) else msgspec.json.encode(plain).decode()


def _bytes(value: str | bytes | None) -> bytes | None:
    return value.encode(errors="backslashreplace") if isinstance(value, str) else value

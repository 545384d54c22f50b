"""The part of ingest's ledger that deleting a table needs: voiding all its entries."""

import contextlib

import msgspec

from newsreel.client.journals import JournalClient
from newsreel.formats.framing import PARSE_ERRORS
from newsreel.model.errors import JournalNotFoundError, WrongOffsetError
from newsreel.model.formats import INGEST_LEDGER
from newsreel.model.values import Head

_START = "ingest/start"


class Entry(msgspec.Struct, frozen=True, kw_only=True, tag_field="entry"):
    """It has the first version that means the same, so that earlier releases can read on."""

    version: int = 1

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


class Restart(Entry, frozen=True, tag="restart"):
    """The user chose to start over. The register `_START` points here, past all that is void."""


class _Versioned(msgspec.Struct):
    version: int


def start_of(head: Head) -> int:
    return int(str(head.registers.get(_START, 0)))


def check_version(line: bytes, ledger: str) -> None:
    INGEST_LEDGER.check(msgspec.json.decode(line, type=_Versioned).version, ledger)


async def check_not_newer(client: JournalClient, ledger: str) -> None:
    """Starting over may void damage, but not a later release's entries."""
    pending = b""
    with contextlib.suppress(JournalNotFoundError):
        start = start_of(await client.head(ledger))
        async with contextlib.aclosing(client.read(ledger, start, skip_gaps=True)) as chunks:
            async for chunk in chunks:
                *lines, pending = (pending + chunk.data).split(b"\n")
                for line in lines:
                    with contextlib.suppress(*PARSE_ERRORS):
                        check_version(line, ledger)


async def start_over(client: JournalClient, ledger: str) -> None:
    """Void all entries so far. It reads none of them, so it works on a damaged ledger."""
    while True:
        end = (await client.head(ledger)).offset
        with contextlib.suppress(WrongOffsetError):
            entry = Restart().line()
            await client.append(ledger, entry, offset=end, set_registers={_START: str(end)})
            return

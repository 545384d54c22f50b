"""What an operator does with a shard's state."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import msgspec

from newsreel.consumer.recovery import records
from newsreel.consumer.recovery.errors import RecoveryError
from newsreel.consumer.recovery.log import AUTHOR, BASE, RecoveryLog, base_of
from newsreel.consumer.recovery.player import Player
from newsreel.model.errors import (
    GapError,
    InvalidInputError,
    JournalNotFoundError,
    WrongOffsetError,
)
from newsreel.model.fragment import Fragment

_OPERATOR = "operator"


class Restored(msgspec.Struct, frozen=True):
    kind: str
    checkpoint: bytes
    files: list[Path]


async def prune(log: RecoveryLog, *, dry_run: bool = False) -> list[Fragment]:
    """Delete the log's files that no hint, standby or recovery needs."""
    end = await log.prunable()
    return await log.client.prune(log.name, end=end, dry_run=dry_run) if end else []


async def restore(log: RecoveryLog, folder: Path) -> Restored:
    """Put the last committed state in a new or empty folder. The shard is not disturbed."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidInputError(f"{folder} is not an empty folder. Name a new one.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".restoring-", dir=folder) as scratch:
        played = Path(scratch, "files")
        commit = None
        with contextlib.suppress(JournalNotFoundError):
            async with Player(log, played) as player:
                await player.catch_up()
                commit = player.playback.commit
        if commit is None:
            raise RecoveryError(
                f"the recovery log {log.name!r} holds no state: the shard has not committed yet, "
                "or keeps its state in a database of its own.",
                journal=log.name,
            )
        files = [Path(shutil.move(file, folder)) for file in sorted(played.iterdir())]
    return Restored(commit.kind, commit.checkpoint, files)


async def write_off(log: RecoveryLog) -> tuple[int, int]:
    """Accept that the log's tail is lost, and return its range.

    The shard goes on from the last commit before it, so it may repeat output.
    """
    head = (await log.client.head(log.name)).offset
    hint = await log.hint()
    at = hint.base if hint else 0
    while at < head:
        try:
            async for chunk in log.client.read(log.name, at, end=head):
                at = chunk.end
        except GapError as gap:
            if gap.end == head:
                mark = records.encode(records.WriteOff(at))
                # The register may name a sweep whose end is lost. The hint never does.
                await log.client.append(log.name, mark, offset=head, set_registers={BASE: None})
                return at, head
            at = gap.end
    raise InvalidInputError(
        f"the recovery log {log.name!r} has not lost its tail, and no other loss can be accepted: "
        "later commits build on what came before."
    )


async def start_over(log: RecoveryLog) -> None:
    """Forget a shard's state on purpose. A database of the application's own is left as it is."""
    mark = records.encode(records.StartOver())
    with contextlib.suppress(JournalNotFoundError):
        while True:
            at = (await log.client.head(log.name)).offset
            registers = {AUTHOR: _OPERATOR, BASE: str(at)}
            with contextlib.suppress(WrongOffsetError):
                await log.client.append(log.name, mark, offset=at, set_registers=registers)
                break
    await log.drop_hint()


async def discard(log: RecoveryLog) -> None:
    """As `start_over`, for a shard that will not run and so would never prune its old files."""
    await start_over(log)
    with contextlib.suppress(JournalNotFoundError):
        await log.client.flush(log.name)
        await log.client.prune(log.name, end=base_of(await log.client.head(log.name)))
        await log.client.flush(log.timers_name)
        await log.client.prune(log.timers_name, end=(await log.client.head(log.timers_name)).offset)

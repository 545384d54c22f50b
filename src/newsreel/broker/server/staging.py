"""Large appends wait here until they are whole, so that a slow writer holds up nobody."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Self

from newsreel.model.environment import Environment
from newsreel.model.errors import LimitExceededError, NewsreelError, ProtocolError, UnavailableError
from newsreel.model.units import format_size
from newsreel.wire.messages import MAX_APPEND_BYTES, MAX_STAGED_APPENDS_PER_CONNECTION

MAX_STAGED_BYTES = 2 * MAX_APPEND_BYTES
# Each takes a file descriptor.
MAX_STAGED_APPENDS = 4096


class Staging:
    """A broker's folder for unfinished appends, and what all its doors may put there together."""

    def __init__(
        self, folder: Path, max_append: int = MAX_APPEND_BYTES, max_bytes: int = MAX_STAGED_BYTES
    ) -> None:
        self.folder = folder
        # One that comes over HTTP or gRPC is staged at that door, and again at its primary.
        self.max_append = min(max_append, max_bytes // 2)
        self.max_bytes = max_bytes
        self.bytes = 0
        self.appends = 0

    def room(self) -> "Room":
        return Room(self)

    def check_size(self, size: int) -> None:
        if size > self.max_append:
            raise LimitExceededError(
                f"one append holds at most {format_size(self.max_append)}. Split this one."
            )


class Room:
    """One append's share of the staging folder, until it is closed."""

    def __init__(self, staging: Staging) -> None:
        if staging.appends >= MAX_STAGED_APPENDS:
            raise UnavailableError(
                f"the broker already holds {MAX_STAGED_APPENDS} unfinished appends. Try again soon."
            )
        staging.appends += 1
        self.size = 0
        self._staging = staging
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, size: int) -> None:
        staging = self._staging
        staging.check_size(self.size + size)
        if staging.bytes + size > staging.max_bytes:
            raise UnavailableError(
                f"unfinished appends fill the broker's {format_size(staging.max_bytes)} for them. "
                "Try again soon, or raise its --max-staged."
            )
        staging.bytes += size
        self.size += size

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._staging.appends -= 1
            self._staging.bytes -= self.size


class StagedAppend:
    """A file with no name, so that nothing is left behind however the broker or client ends."""

    def __init__(self, staging: Staging) -> None:
        self.size = 0
        with contextlib.ExitStack() as stack:
            self._room = stack.enter_context(staging.room())
            self._file = tempfile.TemporaryFile(dir=staging.folder)  # noqa: SIM115
            stack.pop_all()

    def add(self, data: bytes) -> None:
        self._room.add(len(data))
        self._file.write(data)
        self._file.flush()
        self.size += len(data)

    def read(self, position: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, position)

    def close(self) -> None:
        self._room.close()
        with contextlib.suppress(OSError):  # Closing retries a write that found the disk full.
            self._file.close()


class StagedAppends:
    """Those of one connection, by the ids that its client gave them."""

    def __init__(self, staging: Staging, env: Environment) -> None:
        self._staging = staging
        self._env = env
        # None for one that failed, so that its later pieces cannot start it afresh.
        self._by_id: dict[int, StagedAppend | None] = {}
        self._added_at = 0.0

    def add(self, stage: int, data: bytes) -> None:
        """An error, which may be an OSError, drops the whole append."""
        most = MAX_STAGED_APPENDS_PER_CONNECTION
        if stage not in self._by_id and len(self._by_id) >= most:
            raise ProtocolError(f"a client may stage {most} large appends at once.")
        self._added_at = self._env.monotonic()
        try:
            if stage not in self._by_id:
                self._by_id[stage] = StagedAppend(self._staging)
            if (staged := self._by_id[stage]) is None:
                raise UnavailableError("an earlier piece of this append was refused.")
            staged.add(data)
        except (OSError, NewsreelError):
            self._drop(stage)
            raise

    def take(self, stage: int) -> StagedAppend | None:
        """For the caller to close. None if it failed or never began."""
        return self._by_id.pop(stage, None)

    def drop_if_idle_since(self, moment: float) -> None:
        if self._added_at < moment:
            self.close()

    def close(self) -> None:
        for stage in self._by_id:
            self._drop(stage)

    def _drop(self, stage: int) -> None:
        if (staged := self._by_id.get(stage)) is not None:
            staged.close()
        self._by_id[stage] = None

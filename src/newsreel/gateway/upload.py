"""An append that comes in pieces through a door. It is taken whole before it gets an offset."""

import asyncio
import contextlib
import hashlib
import tempfile
from collections.abc import AsyncIterator

from newsreel.broker.server.staging import Staging
from newsreel.client.content import FileRange, take_content
from newsreel.client.journals import submit_apart, submit_content
from newsreel.gateway.client import DoorClient
from newsreel.gateway.doors import Doors
from newsreel.model.errors import DiskError, OutcomeUnknownError, UnauthenticatedError
from newsreel.model.registers import Conditions
from newsreel.model.values import Commit
from newsreel.wire.auth.tokens import Capability

# How long a caller may pause in the middle of a request.
IDLE_SECONDS = 60.0

_MEMORY_BYTES = 256 << 10  # Of one upload. A larger one waits on disk.


class Upload:
    def __init__(self, client: DoorClient, staging: Staging) -> None:
        self.client = client
        self.size = 0
        self.sent: asyncio.Future[Commit] | None = None
        self._digest = hashlib.sha1(usedforsecurity=False)
        self._room = staging.room()
        folder = str(staging.folder)
        self.file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, dir=folder)  # noqa: SIM115

    @property
    def sha1(self) -> str:
        return self._digest.hexdigest()

    async def add(self, data: bytes) -> None:
        self._room.add(len(data))
        self.size += len(data)
        if self.size <= _MEMORY_BYTES:
            self._keep(data)
        else:
            await asyncio.to_thread(self._keep, data)

    async def commit(self, name: str, conditions: Conditions | None = None) -> Commit:
        self.file.seek(0)
        content = take_content(self.file)
        # Callers share the client, and must not wait while another's large append is checked.
        submit = submit_apart if isinstance(content, FileRange) else submit_content
        self.sent = submit(self.client, name, content, conditions)
        return await asyncio.shield(self.sent)

    def close(self) -> None:
        if self.sent is not None and not self.sent.done():
            # The body outlives a caller who leaves now, since it is still being read.
            self.sent.add_done_callback(lambda _: self.close())
            return
        self._room.close()
        with contextlib.suppress(OSError):  # Closing tries a failed write once more.
            self.file.close()

    def _keep(self, data: bytes) -> None:
        self._digest.update(data)
        try:
            self.file.write(data)
            self.file.flush()
        except OSError as error:
            raise DiskError(
                f"the broker cannot hold this upload: {error.strerror}. Nothing was appended."
            ) from None


@contextlib.asynccontextmanager
async def uploading(doors: Doors, authorization: str | None) -> AsyncIterator[Upload]:
    upload = None
    try:
        async with doors.enter(authorization, Capability.APPEND) as caller:
            with contextlib.closing(Upload(caller.client, doors.staging)) as upload:
                yield upload
    except UnauthenticatedError as error:
        if upload is None or upload.sent is None:
            raise
        raise OutcomeUnknownError(
            "the token lapsed while the append was under way, so the journal holds it once or "
            f"not at all. Read the journal's end to find out. The cause: {error}"
        ) from None

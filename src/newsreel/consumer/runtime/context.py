"""What all the shards of a process share."""

import asyncio
import dataclasses
from collections.abc import Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from newsreel.client.journals import JournalClient
from newsreel.cluster.keyspace.base import Keyspace
from newsreel.consumer.definition import Definition
from newsreel.consumer.runtime.clock import Clock
from newsreel.consumer.runtime.directory import Directory
from newsreel.consumer.runtime.tenure import Tenure

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class ProcessContext:
    """`client`, `keys`, `directory` and `tenure` belong to `loop`. `keys` are the application's."""

    definition: Definition
    member: str
    client: JournalClient
    keys: Keyspace
    directory: Directory
    folder: Path
    loop: asyncio.AbstractEventLoop
    tenure: Tenure
    clock: Clock

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run something on the loop, from a shard's thread."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

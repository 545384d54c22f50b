"""A store in HDFS, through hdfs-native, which speaks Hadoop's protocols without a JVM."""

import contextlib
import functools
import itertools
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from hdfs_native import Client, FileStatus, WriteOptions

from newsreel.model.errors import BlobNotFoundError, StoreError
from newsreel.store.address import Address
from newsreel.store.backends import remote
from newsreel.store.base import (
    ABANDONED_SECONDS,
    PARTIAL_FOLDER,
    PARTIAL_PREFIX,
    Blob,
    Pieces,
    check_path,
    in_blocks,
    not_found,
    partial_name,
    walk,
)

_Result = TypeVar("_Result")
_TRANSFER_BYTES = 1 << 20
_PAGE_FILES = 1000
_MAX_CALLS = 64
_TEMPORARY = re.compile(r"in time|Retriable|Standby|SafeMode|too busy|Connection reset")


class HdfsStore:
    def __init__(self, address: Address) -> None:
        self.url = address.url
        self._namenode = f"hdfs://{address.host}"
        self._root = f"/{address.folder}"
        self._replication = int(address.options.get("replication", 0)) or None
        self._calls = threading.Semaphore(_MAX_CALLS)
        self._next_sweep = 0.0

    def list(self, folder: str, after: str = "") -> Iterator[Blob]:
        found: dict[str, Blob] = {}

        def children(parent: str) -> Iterator[str]:
            for status in self._statuses(parent):
                blob = self._blob(status)
                if status.isdir:
                    yield f"{blob.path}/"
                elif not blob.path.rpartition("/")[2].startswith(PARTIAL_PREFIX):
                    found[blob.path] = blob
                    yield blob.path

        return map(found.pop, walk(folder, after, children))

    def get(self, path: str, start: int = 0) -> Pieces:
        target = self._root + check_path(path)
        file = self._call("read", path, lambda: self._client.read(target))
        for position in range(start, len(file), _TRANSFER_BYTES):
            size = min(_TRANSFER_BYTES, len(file) - position)
            yield self._call("read", path, functools.partial(file.read_range, position, size))

    def put(self, path: str, pieces: Iterable[bytes], *, gzip_encoded: bool = False) -> Blob:
        target = self._root + check_path(path)
        partial = f"{PARTIAL_FOLDER}/{partial_name()}"
        step = functools.partial(self._call, "write", path)
        self._sweep()
        options = WriteOptions(replication=self._replication, create_parent=True)
        file = step(lambda: self._client.create(self._root + partial, options))
        try:
            for block in in_blocks(pieces, _TRANSFER_BYTES):
                step(functools.partial(file.write, block))
            # Closing alone leaves the bytes in the datanodes' memory. Erasure-coded files
            # cannot be synced.
            step(functools.partial(_sync, file.hsync))
            step(file.close)
            step(lambda: self._client.mkdirs(target.rpartition("/")[0] or "/", 0o755, True))
            step(lambda: self._client.rename(self._root + partial, target, overwrite=True))
        except Exception as error:
            with contextlib.suppress(StoreError):
                # Python 3.13 reports a writer that fails to close as it is collected.
                if not isinstance(error, StoreError):
                    step(file.close)
                self.delete(partial)
            raise
        return self._blob(self._call("write", path, lambda: self._client.get_file_info(target)))

    def delete(self, path: str) -> None:
        target = self._root + check_path(path)
        self._call("delete", path, lambda: self._client.delete(target))

    def sign(self, paths: Sequence[str], seconds: float) -> Sequence[None]:
        return [None] * len(paths)

    @functools.cached_property
    def _client(self) -> Client:
        policy = remote.RETRY_POLICY
        config = {
            "dfs.client.failover.max.attempts": policy.retries,
            "dfs.client.failover.sleep.base.millis": int(policy.first_pause_seconds * 1000),
            "dfs.client.failover.sleep.max.millis": int(policy.longest_pause_seconds * 1000),
        }
        return Client(self._namenode, {name: str(value) for name, value in config.items()})

    def _statuses(self, folder: str) -> Iterator[FileStatus]:
        top = (self._root + folder).rstrip("/") or "/"
        try:
            self._call("list", folder, lambda: self._client.get_file_info(top))
        except BlobNotFoundError:
            return
        found = self._call("list", folder, lambda: self._client.list_status(top))
        while page := self._call("list", folder, lambda: [*itertools.islice(found, _PAGE_FILES)]):
            yield from page

    def _blob(self, status: FileStatus) -> Blob:
        path = status.path.removeprefix(self._root)
        return Blob(path, status.length, status.modification_time / 1000)

    def _sweep(self) -> None:
        if time.monotonic() < self._next_sweep:
            return
        # HDFS dates an open file from its creation, so a slow upload needs longer to look dead.
        oldest = time.time() - 24 * ABANDONED_SECONDS
        for blob in map(self._blob, self._statuses(f"{PARTIAL_FOLDER}/")):
            if blob.mod_time < oldest:
                with contextlib.suppress(StoreError):
                    self.delete(blob.path)
        self._next_sweep = time.monotonic() + ABANDONED_SECONDS

    def _call(self, action: str, path: str, request: Callable[[], _Result]) -> _Result:
        try:
            return self._in_time(request)
        except FileNotFoundError:
            if action != "write":
                raise not_found(self.url, path) from None
            cause = "its unfinished file or its folder was removed"
        except TimeoutError:
            cause = "it did not answer in time"
        except Exception as error:
            # A namenode sends its whole stack trace.
            cause = re.split(r"\\n|\n", str(error))[0][:300].rstrip(".")
        raise StoreError(
            f"store {self.url} cannot {action} {path!r}: {cause}. "
            "Check the namenode, the datanodes and this user's permissions.",
            temporary=bool(_TEMPORARY.search(cause)),
        )

    def _in_time(self, request: Callable[[], _Result]) -> _Result:
        """The client would wait for a silent namenode for ever, so it waits in another thread."""
        outcome: Future[_Result] = Future()

        def run() -> None:
            try:
                outcome.set_result(request())
            except Exception as error:
                outcome.set_exception(error)
            finally:
                self._calls.release()

        if not self._calls.acquire(timeout=remote.RETRY_POLICY.silence_seconds):
            raise TimeoutError
        threading.Thread(target=run, name="newsreel-hdfs", daemon=True).start()
        try:
            return outcome.result(remote.RETRY_POLICY.silence_seconds)
        except TimeoutError:
            # Its connection may be dead for good; the next call makes another.
            self.__dict__.pop("_client", None)
            raise


def _sync(hsync: Callable[[], None]) -> None:
    with contextlib.suppress(NotImplementedError):
        hsync()

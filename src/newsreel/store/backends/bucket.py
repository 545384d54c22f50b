"""A store in a bucket of S3, GCS or Azure, through obstore."""

import abc
import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

import obstore
from obstore.exceptions import BaseError

from newsreel.model.errors import BlobNotFoundError, StoreError
from newsreel.store.backends import remote
from newsreel.store.base import (
    PIECE_BYTES,
    Blob,
    Pieces,
    check_folder,
    check_path,
    in_blocks,
)

# Clouds take 10,000 parts, so this allows 80 GiB.
PART_BYTES = 8 << 20
_PARTS_IN_FLIGHT = 2
_PAGE_BLOBS = 1000
_SMALL_BYTES = 1 << 20
_LONGEST_SIGNATURE_SECONDS = 7 * 86400

T = TypeVar("T")


def setting(*variables: str) -> str:
    """The value of the first of these environment variables that has one."""
    return next(filter(None, map(os.environ.get, variables)), "")


def is_on(variable: str) -> bool:
    """Whether obstore takes an environment variable for true."""
    return setting(variable).lower() in ("1", "true", "on", "yes", "y")


def cannot_open(url: str) -> StoreError:
    return StoreError(
        f"store {url} cannot be opened: its credentials or options are missing or malformed. "
        "Check the URL, the environment's variables and the files they name."
    )


def signature_life(seconds: float) -> int:
    """As near to these seconds as clouds allow."""
    return int(min(max(seconds, 1), _LONGEST_SIGNATURE_SECONDS))


class BucketStore(abc.ABC):
    def __init__(self, url: str, prefix: str, attributes: dict[str, str] | None = None) -> None:
        self.url = url
        self._prefix = prefix
        self._attributes = attributes or {}
        self._clients: dict[tuple[bool, bool], Any] = {}

    @abc.abstractmethod
    def _connect(self, **settings: Any) -> Any:
        """An obstore store with these `client_options` and this `retry_config`."""

    def list(self, folder: str, after: str = "") -> Iterator[Blob]:
        prefix = self._prefix + check_folder(folder)
        offset = self._prefix + after if after else None
        given: set[str] = set()
        try:
            for blob in self._list(prefix, offset, long_retries=False):
                given.add(blob.path)
                yield blob
        except StoreError as error:
            if not remote.is_overloaded(error.http_status):
                raise
            # It starts again, since Azure's hierarchical namespaces order "/" differently.
            again = self._list(prefix, offset, long_retries=True)
            yield from (one for one in again if one.path not in given)

    def _list(self, prefix: str, offset: str | None, *, long_retries: bool) -> Iterator[Blob]:
        client = self._client(long_retries=long_retries)
        with self._errors("list", prefix.removeprefix(self._prefix)):
            for page in obstore.list(client, prefix or None, offset=offset, chunk_size=_PAGE_BLOBS):
                for found in page:
                    # A console's "create folder" leaves an object named like the folder itself.
                    # Azurite takes no notice of an offset.
                    if found["path"].startswith(prefix) and found["path"] > (offset or ""):
                        path = found["path"][len(self._prefix) :]
                        yield Blob(path, found["size"], found["last_modified"].timestamp())

    def get(self, path: str, start: int = 0) -> Pieces:
        key = self._key(path)
        request = functools.partial(self._request, "read", path)
        options: Any = {}
        size: int | None = None

        def open_at(position: int) -> Iterator[bytes]:
            nonlocal size
            if position:
                # A range that begins at the end is an error in HTTP.
                if size is None:
                    size = request(lambda client: obstore.head(client, key))["size"]
                if position >= size:
                    return
                options["range"] = {"offset": position}
            reply = request(lambda client: obstore.get(client, key, options=options))
            size = reply.meta["size"]
            if reply.meta["e_tag"]:
                options["if_match"] = reply.meta["e_tag"]
            with self._errors("read", path):
                yield from map(bytes, reply.stream(min_chunk_size=PIECE_BYTES))

        return remote.resumed(open_at, start)

    def put(self, path: str, pieces: Iterable[bytes], *, gzip_encoded: bool = False) -> Blob:
        key = self._key(path)
        attributes = self._attributes | ({"Content-Encoding": "gzip"} if gzip_encoded else {})
        source = _Source(pieces)
        start = b"".join(itertools.islice(source.blocks, PART_BYTES // PIECE_BYTES))
        try:
            with self._errors("write", path):
                if len(start) < PART_BYTES:
                    self._put_whole(key, start, attributes)
                else:
                    parts = itertools.chain(iter([start]), source.blocks)
                    del start
                    self._put_parts(key, parts, attributes)
        except Exception:
            if source.failure is not None:
                raise source.failure from None
            raise
        return Blob(path, source.size, time.time())

    def delete(self, path: str) -> None:
        key = self._key(path)
        with contextlib.suppress(BlobNotFoundError):
            self._request("delete", path, lambda client: obstore.delete(client, key))

    def _put_whole(self, key: str, data: bytes, attributes: dict[str, str]) -> None:
        def put(client: Any) -> None:
            obstore.put(client, key, data, attributes=attributes, use_multipart=False)

        path = key.removeprefix(self._prefix)
        self._request("write", path, put, large=len(data) > _SMALL_BYTES)

    def _put_parts(self, key: str, pieces: Iterator[bytes], attributes: dict[str, str]) -> None:
        # obstore draws pieces from inside its runtime, where a source could not use a store.
        with ThreadPoolExecutor(1, "newsreel-upload") as outside:
            obstore.put(
                # Its source can be read only once.
                self._client(long_retries=True, large=True),
                key,
                iter(lambda: outside.submit(next, pieces, b"").result(), b""),
                attributes=attributes,
                chunk_size=PART_BYTES,
                max_concurrency=_PARTS_IN_FLIGHT,
            )

    def _request(
        self, action: str, path: str, request: Callable[[Any], T], *, large: bool = False
    ) -> T:
        """obstore retries all failures alike, so only an overloaded store gets its long retries."""
        try:
            with self._errors(action, path):
                return request(self._client(large=large))
        except StoreError as error:
            if not remote.is_overloaded(error.http_status):
                raise
        with self._errors(action, path):
            return request(self._client(long_retries=True, large=large))

    def _client(self, *, long_retries: bool = False, large: bool = False) -> Any:
        if (long_retries, large) not in self._clients:
            self._clients[long_retries, large] = self._new_client(long_retries, large)
        return self._clients[long_retries, large]

    def _new_client(self, long_retries: bool, large: bool) -> Any:
        policy = remote.RETRY_POLICY
        silence = policy.upload_seconds if large else policy.silence_seconds
        options = {
            "allow_http": True,
            # A download may take as long as its reader does. Only silence is timed.
            "timeout": timedelta(days=1),
            "connect_timeout": timedelta(seconds=policy.connect_seconds),
            "read_timeout": timedelta(seconds=silence),
        }
        seconds = policy.overloaded_seconds if long_retries else policy.retry_seconds
        pause = policy.longest_pause_seconds / 3 if long_retries else policy.first_pause_seconds
        retry = {
            "max_retries": sys.maxsize if long_retries else policy.retries,
            "retry_timeout": timedelta(seconds=seconds),
            "backoff": {
                "init_backoff": timedelta(seconds=pause),
                "max_backoff": timedelta(seconds=policy.longest_pause_seconds),
                "base": 2,
            },
        }
        try:
            return self._connect(client_options=options, retry_config=retry)
        except (BaseError, ValueError, OSError):
            raise cannot_open(self.url) from None

    def _key(self, path: str) -> str:
        return self._prefix + check_path(path)

    @contextlib.contextmanager
    def _errors(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            raise remote.explain(self.url, action, path, str(error)) from None


class _Source:
    """What is being uploaded. Its own failure must not be taken for the store's."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.size = 0
        self.failure: Exception | None = None
        self.blocks = self._read(pieces)

    def _read(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        try:
            for block in in_blocks(pieces):
                self.size += len(block)
                yield block
        except Exception as error:
            self.failure = error
            raise

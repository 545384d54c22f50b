"""Counts and times what this process asks of its stores."""

import contextlib
import copy
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from newsreel.model.errors import BlobNotFoundError, StoreError
from newsreel.model.histogram import Histogram
from newsreel.store.base import Blob, Pieces, SignedUrl, Store

__all__ = ["MeteredStore", "Usage", "usage"]

_BUCKET_SECONDS = (0.01, 0.04, 0.16, 0.64, 2.56, 10.24)
# Specs name stores, so there may be any number. Later ones are counted together.
MAX_STORES = 32
OTHER_STORES = "other"


@dataclass
class Usage:
    seconds: Histogram = field(default_factory=lambda: Histogram(_BUCKET_SECONDS))
    bytes: int = 0


_lock = threading.Lock()
_labels: set[str] = set()
_usage: dict[tuple[str, str, str], Usage] = {}


def usage() -> dict[tuple[str, str, str], Usage]:
    """By store, operation and status, as Gazette names them."""
    with _lock:
        return copy.deepcopy(_usage)


class MeteredStore:
    def __init__(self, store: Store) -> None:
        self.url = store.url
        self._inner = store

    def list(self, folder: str, after: str = "") -> Iterator[Blob]:
        with self._timed("list"):
            yield from self._inner.list(folder, after)

    def get(self, path: str, start: int = 0) -> Pieces:
        with contextlib.closing(self._inner.get(path, start)) as pieces:
            # How long the rest takes is up to the reader.
            with self._timed("get"):
                first = next(pieces, None)
            if first is not None:
                yield first
                del first
                yield from pieces

    def put(self, path: str, pieces: Iterable[bytes], *, gzip_encoded: bool = False) -> Blob:
        with self._timed("put") as spent:
            blob = self._inner.put(path, pieces, gzip_encoded=gzip_encoded)
            spent.bytes = blob.size
        return blob

    def delete(self, path: str) -> None:
        with self._timed("remove"):
            self._inner.delete(path)

    def sign(self, paths: Sequence[str], seconds: float) -> Sequence[SignedUrl | None]:
        with self._timed("signget"):
            return self._inner.sign(paths, seconds)

    @contextlib.contextmanager
    def _timed(self, operation: str) -> Iterator[Usage]:
        spent, status, began = Usage(), "success", time.perf_counter()
        try:
            yield spent
        except StoreError as error:
            # Looking for a note that is not there is routine, and the store did answer.
            status = "success" if isinstance(error, BlobNotFoundError) else "error"
            raise
        finally:
            _record(self.url, operation, status, time.perf_counter() - began, spent.bytes)


def _record(url: str, operation: str, status: str, seconds: float, size: int) -> None:
    label = url.partition("?")[0]
    with _lock:
        if len(_labels) < MAX_STORES:
            _labels.add(label)
        label = label if label in _labels else OTHER_STORES
        # A counter that appears with its first error would show no increase.
        for each in ("success", "error"):
            _usage.setdefault((label, operation, each), Usage())
        total = _usage[label, operation, status]
        total.seconds.add(seconds)
        total.bytes += size

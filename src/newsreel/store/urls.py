"""From a URL to its store."""

import functools
import os
from pathlib import Path

from newsreel import extras
from newsreel.store.address import parse_address
from newsreel.store.backends.folder import FolderStore
from newsreel.store.backends.metered import MeteredStore
from newsreel.store.base import Store

__all__ = ["local_folder", "normalise", "open_store"]


def normalise(text: str | os.PathLike[str]) -> str:
    """The URL of a store given as a URL or a folder's path. Its path ends in "/"."""
    return parse_address(text).url


def local_folder(url: str) -> Path | None:
    """The folder that a file:// URL names; None for any other store."""
    address = parse_address(url)
    return Path("/", address.folder) if address.scheme == "file" else None


def open_store(url: str | os.PathLike[str]) -> Store:
    """The store at `url`, shared by all threads. Opening it sends no request."""
    return _open(normalise(url))


@functools.lru_cache(maxsize=256)
def _open(url: str) -> Store:
    return MeteredStore(_connect(url))


def _connect(url: str) -> Store:
    address = parse_address(url)
    # Each client is imported only for those who use it: they take memory and time.
    match address.scheme:
        case "file":
            return FolderStore(url, Path("/", address.folder))
        case "s3":
            from newsreel.store.backends.s3 import open_s3

            return open_s3(address)
        case "hdfs":
            extras.HDFS.require()
            from newsreel.store.backends.hdfs import HdfsStore

            return HdfsStore(address)
        case "gs":
            from newsreel.store.backends.gcs import GcsStore

            return GcsStore(address)
        case _:
            from newsreel.store.backends.azure import AzureBlobStore

            return AzureBlobStore(address)

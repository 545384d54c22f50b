"""Downloading through a signed URL, which takes no credentials and no cloud's library."""

import http.client
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from newsreel.model.errors import InvalidInputError, StoreError
from newsreel.model.fragment import Codec, Fragment
from newsreel.store.backends import remote
from newsreel.store.base import PIECE_BYTES, Pieces

_ERROR_BODY_BYTES = 4096
_BROKEN = (OSError, http.client.HTTPException)


def download(signed_url: str, fragment: Fragment) -> Pieces:
    """The stored bytes behind a signed URL. Errors name the store and the path instead of it."""
    if not signed_url.startswith(("https://", "http://")):
        raise InvalidInputError(f"the signed URL of {fragment.path!r} is not an HTTP URL.")
    # Either way the file comes as it is stored, so that ranges mean the same each time.
    encoding = "gzip" if fragment.codec == Codec.GZIP_OFFLOAD_DECOMPRESSION else "identity"

    def open_at(position: int) -> Iterator[bytes]:
        headers = {"Accept-Encoding": encoding}
        if position:
            headers["Range"] = f"bytes={position}-"
        request = urllib.request.Request(signed_url, headers=headers)
        try:
            with remote.with_retries(lambda: send(request)) as reply:
                # GCS may ignore the range of a file that has a Content-Encoding.
                whole = reply.status != http.HTTPStatus.PARTIAL_CONTENT
                yield from remote.skipping(_body(reply), position if whole else 0)
        except _BROKEN as error:
            raise explain(error) from None

    def send(request: urllib.request.Request) -> Any:
        try:
            return urllib.request.urlopen(request, timeout=remote.RETRY_POLICY.silence_seconds)
        except _BROKEN as error:
            raise explain(error) from None

    def explain(error: Exception) -> StoreError:
        return remote.explain(fragment.store, "read", fragment.path, _report(error))

    return remote.resumed(open_at, 0)


def _body(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    while piece := reply.read(PIECE_BYTES):
        yield piece
    # http.client takes a dropped connection for the end.
    if reply.length:
        raise http.client.IncompleteRead(b"")


def _report(error: Exception) -> str:
    if not isinstance(error, urllib.error.HTTPError):
        return repr(error)
    try:
        with error:
            body = error.read(_ERROR_BODY_BYTES).decode(errors="replace")
    except _BROKEN:
        body = ""
    return f"status code: {error.code} {body}"

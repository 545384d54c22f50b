"""Google Cloud Storage. obstore lists, writes and deletes.

It cannot read a large file that has a Content-Encoding, which comes with no Content-Length, and
it signs names with '=' or '+' wrongly. So reading and signing are done here.
"""

import hashlib
import http
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from obstore.store import GCSStore

from newsreel.model.errors import StoreError
from newsreel.store.address import Address
from newsreel.store.backends import remote
from newsreel.store.backends.bucket import BucketStore, is_on, setting, signature_life
from newsreel.store.backends.google_account import GoogleAccount, Http
from newsreel.store.base import PIECE_BYTES, Pieces, SignedUrl
from newsreel.store.parallel import in_parallel

_ENDPOINT = "https://storage.googleapis.com"
_ALGORITHM = "GOOG4-RSA-SHA256"
_SIGNING_THREADS = 16
# One call begins no signature after this long, so that its caller answers in time.
_SIGNING_SECONDS = 2.0
# Google rotates the keys that IAM signs with, and promises no more.
_KEYLESS_SECONDS = 12 * 3600


class GcsStore(BucketStore):
    def __init__(self, address: Address) -> None:
        super().__init__(address.url, address.folder)
        self._bucket = address.host
        self._endpoint = address.options.get("endpoint") or setting("GOOGLE_BASE_URL") or _ENDPOINT
        self._http = Http(self.url)
        anonymous = is_on("GOOGLE_SKIP_SIGNATURE")
        self._account = None if anonymous else GoogleAccount(self._http, self._bucket)

    def get(self, path: str, start: int = 0) -> Pieces:
        url = self._url_of(path)
        versions = set()

        def open_at(position: int) -> Iterator[bytes]:
            # Unasked, GCS unpacks what has a Content-Encoding.
            headers = {"Accept-Encoding": "gzip"}
            if position:
                headers["Range"] = f"bytes={position}-"
            options: Any = {"headers": headers, "stream": True}
            try:
                reply = self._http.send("read", path, "GET", url, self._token(), **options)
            except StoreError as error:
                if error.http_status == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return
                raise
            with reply, self._http.errors("read", path):
                versions.add(reply.headers.get("ETag"))
                if len(versions) > 1:
                    raise remote.explain(self.url, "read", path, "status code: 412")
                body = iter(lambda: reply.raw.read(PIECE_BYTES, decode_content=False), b"")
                # It may ignore the range of a file that has a Content-Encoding.
                whole = reply.status_code != http.HTTPStatus.PARTIAL_CONTENT
                yield from remote.skipping(body, position if whole else 0)

        return remote.resumed(open_at, start)

    def sign(self, paths: Sequence[str], seconds: float) -> Sequence[SignedUrl | None]:
        account, life = self._account, signature_life(seconds)
        if account is None or account.email is None:
            return [None] * len(paths)
        deadline = time.monotonic() + _SIGNING_SECONDS

        def in_time() -> Iterator[str]:
            for path in paths:
                yield path
                if time.monotonic() > deadline:
                    return

        if account.has_key:
            return [self._sign(account, path, life) for path in in_time()]
        life = min(life, _KEYLESS_SECONDS)
        return in_parallel(lambda it: self._sign(account, it, life), in_time(), _SIGNING_THREADS)

    def _sign(self, account: GoogleAccount, path: str, life: int) -> SignedUrl:
        """By Google's V4 signing process."""
        url, now = self._url_of(path), int(time.time())
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
        scope = f"{stamp[:8]}/auto/storage/goog4_request"
        in_order = {
            "X-Goog-Algorithm": _ALGORITHM,
            "X-Goog-Credential": f"{account.email}/{scope}",
            "X-Goog-Date": stamp,
            "X-Goog-Expires": life,
            "X-Goog-SignedHeaders": "host",
        }
        query, parts = urlencode(in_order, quote_via=quote), urlsplit(url)
        request = f"GET\n{parts.path}\n{query}\nhost:{parts.netloc}\n\nhost\nUNSIGNED-PAYLOAD"
        text = f"{_ALGORITHM}\n{stamp}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        signature = account.sign(path, text.encode()).hex()
        return SignedUrl(f"{url}?{query}&X-Goog-Signature={signature}", now + life)

    def _url_of(self, path: str) -> str:
        return f"{self._endpoint}/{self._bucket}/{quote(self._key(path))}"

    def _token(self) -> str:
        return self._account.token() if self._account else ""

    def _client(self, *, long_retries: bool = False, large: bool = False) -> Any:
        # Inside obstore, a failure to get a token would lose its cause.
        self._token()
        return super()._client(long_retries=long_retries, large=large)

    def _connect(self, **settings: Any) -> GCSStore:
        def provide() -> Any:
            # The account keeps the token, so obstore may ask for it at every request.
            return {"token": self._token(), "expires_at": datetime.now(UTC) + timedelta(minutes=1)}

        config: Any = {"base_url": self._endpoint}
        return GCSStore(self._bucket, config=config, credential_provider=provide, **settings)

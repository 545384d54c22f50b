"""Who this process is to Google: its tokens and its signatures, through google-auth."""

import base64
import contextlib
import copy
import http
import json
import ssl
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import google.auth
import requests
import urllib3
from google.auth.credentials import Signing, with_scopes_if_required
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request
from google.oauth2 import service_account

from newsreel.model.errors import StoreError
from newsreel.store.backends import remote
from newsreel.store.backends.bucket import cannot_open, setting

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_IAM = "https://iamcredentials.googleapis.com"
_CONNECTIONS = 64
# A failure answers for those who waited behind it, and for a while longer if no credentials
# were found: looking for a metadata service that is not there takes seconds.
_REFRESH_AGAIN_SECONDS = 0.5
_SEARCH_AGAIN_SECONDS = 30.0


class Http:
    """Requests to Google on behalf of one store, over connections that are kept."""

    def __init__(self, store: str) -> None:
        self.store = store
        self.session = requests.Session()
        # The same authorities as obstore trusts: the system's, or those of SSL_CERT_FILE.
        self.session.verify = ssl.get_default_verify_paths().cafile or True
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))

    def send(
        self, action: str, path: str, method: str, url: str, token: str, **options: Any
    ) -> requests.Response:
        """Raises StoreError unless the answer is a success."""
        options["timeout"] = (
            remote.RETRY_POLICY.connect_seconds,
            remote.RETRY_POLICY.silence_seconds,
        )

        # As `auth`, it also keeps requests from using ~/.netrc.
        def authorize(request: Any) -> Any:
            request.headers.update({"Authorization": f"Bearer {token}"} if token else {})
            return request

        def attempt() -> requests.Response:
            with self.errors(action, path):
                reply = self.session.request(method, url, auth=authorize, **options)
                if reply.status_code < http.HTTPStatus.MULTIPLE_CHOICES:
                    return reply
                report = f"status code: {reply.status_code} {reply.text}"
            raise remote.explain(self.store, action, path, report)

        return remote.with_retries(attempt)

    @contextlib.contextmanager
    def errors(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise remote.explain(self.store, action, path, repr(error)) from None


class GoogleAccount:
    def __init__(self, http: Http, bucket: str) -> None:
        self._http = http
        self._bucket = bucket
        self._request = Request(http.session)
        self._lock = threading.Lock()
        self._found: Any = None
        self._failure: StoreError | None = None
        self._again_at = 0.0

    def token(self) -> str:
        return str(self._credentials().token)

    @property
    def email(self) -> str | None:
        """That of the service account. A user or a federated identity has none, and cannot sign."""
        return getattr(self._credentials(), "service_account_email", None)

    @property
    def has_key(self) -> bool:
        return isinstance(self._credentials(), service_account.Credentials)

    def sign(self, path: str, text: bytes) -> bytes:
        """Without a key, this is a request to IAM."""
        credentials = self._credentials()
        if isinstance(credentials, Signing):
            with self._errors():
                return bytes(credentials.sign_bytes(text))  # type: ignore[no-untyped-call]
        # google-auth's own signer gives up at the first 429, and hides the status.
        # An external account names its own way to IAM, which may be a private one.
        named = getattr(credentials, "info", {}).get("service_account_impersonation_url", _IAM)
        url = urljoin(named, f"/v1/projects/-/serviceAccounts/{self.email}:signBlob")
        body = {"payload": base64.b64encode(text).decode()}
        reply = self._http.send("sign", path, "POST", url, credentials.token, json=body)
        with self._http.errors("sign", path):
            return base64.b64decode(reply.json()["signedBlob"])

    def _credentials(self) -> Any:
        """With a token that has minutes left."""
        with self._lock:
            if self._failure and time.monotonic() < self._again_at:
                raise copy.copy(self._failure)
            try:
                self._found = self._found or self._search()
                if not self._found.valid:
                    with self._errors():
                        self._found.refresh(self._send)
            except StoreError as error:
                pause = _REFRESH_AGAIN_SECONDS if self._found else _SEARCH_AGAIN_SECONDS
                self._failure, self._again_at = copy.copy(error), time.monotonic() + pause
                raise
            return self._found

    def _search(self) -> Any:
        try:
            # With scopes, it would also ask a service for the project's name.
            found = _named_key() or google.auth.default(request=self._request)[0]
        except (GoogleAuthError, OSError, ValueError, AttributeError):
            raise cannot_open(self._http.store) from None
        if isinstance(found, service_account.Credentials):
            # It then signs its own tokens.
            found = found.with_always_use_jwt_access(True)  # type: ignore[no-untyped-call]
        return with_scopes_if_required(found, _SCOPES)  # type: ignore[no-untyped-call]

    def _send(self, url: str, *arguments: Any, **options: Any) -> Any:
        """google-auth's transport, with our retries for a token service that is overloaded."""
        options["timeout"] = (
            remote.RETRY_POLICY.connect_seconds,
            remote.RETRY_POLICY.silence_seconds,
        )

        def attempt() -> Any:
            reply = self._request(url, *arguments, **options)
            if remote.is_overloaded(reply.status):
                raise self._explain(f"status code: {reply.status}")
            return reply

        return remote.with_retries(attempt)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (GoogleAuthError, OSError, ValueError, KeyError):
            raise self._explain("the token request failed") from None

    def _explain(self, report: str) -> StoreError:
        return remote.explain(self._http.store, "sign in to", self._bucket, report)


def _named_key() -> Any:
    """The key that obstore's own variables give, if they do."""
    path = setting("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH")
    if text := Path(path).read_text() if path else setting("GOOGLE_SERVICE_ACCOUNT_KEY"):
        load: Any = service_account.Credentials.from_service_account_info
        return load(json.loads(text))
    return None

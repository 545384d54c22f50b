"""What a caller shows to a server, and whom it trusts."""

import asyncio
import dataclasses
import functools
import os
import re
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from newsreel.model.errors import InvalidInputError
from newsreel.wire.addresses import split_address, uses_tls
from newsreel.wire.auth.tls import client_contexts
from newsreel.wire.auth.tokens import CLIENT, Capability, Claims, Keys, unverified_claims
from newsreel.wire.auth.watched import Watched, read_secret

_VARIABLES = {
    "token": "NEWSREEL_TOKEN",
    "token_file": "NEWSREEL_TOKEN_FILE",
    "auth_keys": "NEWSREEL_AUTH_KEYS",
    "auth_keys_file": "NEWSREEL_AUTH_KEYS_FILE",
    "ca_file": "NEWSREEL_TLS_CA_FILE",
    "cert_file": "NEWSREEL_TLS_CERT_FILE",
    "key_file": "NEWSREEL_TLS_KEY_FILE",
}
_SIGNED_SECONDS = 3600.0
_LEAST_SECONDS_BETWEEN_FETCHES = 0.5

File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """A token, and the files for TLS.

    The token is the first of: `token_file`, which is read again when it changes; `token`; one
    that is signed here with `auth_keys_file` or `auth_keys`. A function given as `token` is called
    again when half of its last token's time has passed, on the client's event loop.
    `ca_file` is the authority to trust, and `cert_file` with `key_file` is for mutual TLS.
    """

    token: str | Callable[[], str] | None = field(default=None, repr=False)
    token_file: File | None = None
    auth_keys: str | None = field(default=None, repr=False)
    auth_keys_file: File | None = None
    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None

    def __post_init__(self) -> None:
        if not (self.token is None or isinstance(self.token, str) or callable(self.token)):
            raise InvalidInputError("a token is text, or a function that returns it.")
        if self.key_file and not self.cert_file:
            raise InvalidInputError("a TLS key needs its certificate. Add --tls-cert-file.")

    @classmethod
    def from_environment(cls) -> "Credentials":
        """Those that NEWSREEL_TOKEN, NEWSREEL_TLS_CA_FILE and the like give."""
        return cls(**{name: os.environ.get(key) or None for name, key in _VARIABLES.items()})

    def with_token(self, token: str | Callable[[], str] | None) -> "Credentials":
        """These, with another token if one is given."""
        if token is None:
            return self
        return dataclasses.replace(
            self, token=token, token_file=None, auth_keys=None, auth_keys_file=None
        )

    def environment(self) -> dict[str, str]:
        """The variables that give another process the same credentials, secrets included."""
        values = {name: getattr(self, name) for name in _VARIABLES if getattr(self, name)}
        if callable(self.token):
            values["token"] = self.bearer()
        return {
            _VARIABLES[name]: str(_path(value)) if name.endswith("_file") else value
            for name, value in values.items()
        }

    @property
    def _renews(self) -> bool:
        """Whether a later token may differ from this one."""
        if self.token and not self.token_file:
            return callable(self.token)
        return bool(self.token_file or self.auth_keys or self.auth_keys_file)

    def bearer(self) -> str:
        """The token to show now; "" if there is none."""
        return self._tokens()

    def ssl_context(self) -> ssl.SSLContext:
        """What trusts and shows these certificates, for HTTP clients of your own."""
        return self._contexts.get()

    async def _dial(self, url: str, protocol: asyncio.Protocol) -> None:
        options: dict[str, Any] = {"ssl": self.ssl_context()} if uses_tls(url) else {}
        loop = asyncio.get_running_loop()
        await loop.create_connection(lambda: protocol, *split_address(url), **options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _VARIABLES}

    @functools.cached_property
    def _tokens(self) -> Callable[[], str]:
        if path := _path(self.token_file):
            return Watched([path], lambda: _tidy(read_secret(path, "token"), str(path))).get
        if callable(self.token):
            return self.token if isinstance(self.token, Signer) else _Fetched(self.token)
        if self.token or not (self.auth_keys or self.auth_keys_file):
            token = _tidy(self.token, "the token given") if self.token else ""
            return lambda: token
        return Signer(Keys.watch(self.auth_keys, _path(self.auth_keys_file)), CLIENT)

    @functools.cached_property
    def _contexts(self) -> Watched[ssl.SSLContext]:
        return client_contexts(_path(self.ca_file), _path(self.cert_file), _path(self.key_file))


class Signer:
    """Gives a token of its own making, and a new one when that is half spent or the keys change."""

    def __init__(self, keys: Watched[Keys], capabilities: Capability) -> None:
        self._keys = keys
        self._capabilities = capabilities
        self._signed: tuple[Keys, float, str] | None = None

    def __call__(self) -> str:
        keys, now, last = self._keys.get(), time.time(), self._signed
        if last is None or last[0] is not keys or abs(now - last[1]) > _SIGNED_SECONDS / 2:
            claims = Claims(self._capabilities, expires=now + _SIGNED_SECONDS)
            last = self._signed = keys, now, keys.sign(claims)
        return last[2]


class _Fetched:
    def __init__(self, fetch: Callable[[], str]) -> None:
        self._fetch = fetch
        self._token = ""
        self._due = 0.0

    def __call__(self) -> str:
        if time.time() >= self._due:
            self._due = time.time() + _LEAST_SECONDS_BETWEEN_FETCHES
            try:
                self._token = _tidy(self._fetch(), "what the token's function returned")
            except Exception:
                # The last one may be good for long enough to try again.
                last = unverified_claims(self._token)
                if last is None or not last.seconds_left:
                    self._due = 0.0
                    raise
            if claims := unverified_claims(self._token):
                self._due = max(self._due, time.time() + claims.seconds_left / 2)
        return self._token


def _tidy(text: str, source: str) -> str:
    """A token as it was pasted: perhaps wrapped, quoted, or still after the word Bearer."""
    token = "".join(re.sub(r"(?i)^\s*bearer\s", "", text).split()).strip("\"'")
    if not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]*", token, re.ASCII):
        raise InvalidInputError(
            f"{source} is not a token, which has three parts joined by dots. "
            "Make one with `newsreel tokens create`."
        )
    return token


def _path(file: File | None) -> Path | None:
    return Path(file).expanduser().absolute() if file else None

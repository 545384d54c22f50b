"""A server's keys and certificates, as brokers and consumers are given them."""

import functools
import logging
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from newsreel.model.errors import InvalidInputError
from newsreel.wire.auth.credentials import Credentials, Signer
from newsreel.wire.auth.tls import server_context
from newsreel.wire.auth.tokens import ADMIT_ALL, EVERY, Keys, Verifier
from newsreel.wire.auth.watched import Watched

log = logging.getLogger(__name__)

_STRONG_KEY_BYTES = 32
_ANY_ORIGIN = "any"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")


@dataclass(frozen=True, kw_only=True)
class Security:
    """`cert_file` turns TLS on, and is also what this server shows to those it calls.

    `ca_file` is whom it trusts when it calls. `client_ca_file` makes TLS mutual. Web pages of
    `allow_origins` may use a broker's tables.
    """

    auth_keys: str | None = field(default=None, repr=False)
    auth_keys_file: Path | None = None
    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    ca_file: Path | None = None
    client_ca_file: Path | None = None
    insecure: bool = False
    allow_origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.auth_keys is not None and self.auth_keys_file is not None:
            raise InvalidInputError(
                "both NEWSREEL_AUTH_KEYS and --auth-keys-file are given. Choose one."
            )
        if self.cert_file is None and (self.key_file or self.client_ca_file):
            flag = "--tls-key-file" if self.key_file else "--tls-client-ca-file"
            raise InvalidInputError(f"{flag} means nothing without --tls-cert-file. Add that.")
        for origin in self.allow_origins:
            if origin != _ANY_ORIGIN and not _ORIGIN.fullmatch(_as_sent(origin)):
                raise InvalidInputError(
                    f"--allow-origin {origin!r} is not an origin. Write one with no path, such as "
                    f"https://app.example.com or http://localhost:3000, or `{_ANY_ORIGIN}`."
                )
        if _ANY_ORIGIN in self.allow_origins and not (self.auth_keys or self.auth_keys_file):
            raise InvalidInputError(
                f"with --allow-origin {_ANY_ORIGIN} and no keys, every site that you visit could "
                "read and write your tables. Name the origins, or add --auth-keys-file."
            )

    @functools.cached_property
    def keys(self) -> Watched[Keys] | None:
        if self.auth_keys is None and self.auth_keys_file is None:
            return None
        return Keys.watch(self.auth_keys, self.auth_keys_file)

    @functools.cached_property
    def tls(self) -> Watched[ssl.SSLContext] | None:
        if (cert_file := self.cert_file) is None:
            return None
        others = self.key_file, self.client_ca_file
        return Watched([cert_file, *others], lambda: server_context(cert_file, *others))

    @property
    def verifier(self) -> Verifier | None:
        """None if no token is ever checked."""
        if (keys := self.keys) is not None:
            return lambda token: keys.get().verify(token)
        return None

    @property
    def scheme(self) -> str:
        return "http" if self.cert_file is None else "https"

    @property
    def needs_tokens(self) -> bool:
        return self.keys is not None and not self.keys.get().admits_all

    @property
    def is_private(self) -> bool:
        """Whether it is only for the user who runs it."""
        return not (self.insecure or self.needs_tokens)

    def allows_origin(self, origin: str) -> bool:
        if _ANY_ORIGIN in self.allow_origins and self.needs_tokens:
            return origin.isascii()
        return "://" in origin and origin in map(_as_sent, self.allow_origins)

    def credentials(self) -> Credentials:
        """For this process as a client: the token that it was given, or else one of its own."""
        return Credentials(
            token=self.token,
            token_file=self.token_file,
            auth_keys=self.auth_keys,
            auth_keys_file=self.auth_keys_file,
            ca_file=self.ca_file or self.client_ca_file,
            cert_file=self.cert_file,
            key_file=self.key_file,
        )

    def peer_credentials(self) -> Credentials:
        """For a broker towards the others."""
        return self.credentials().with_token(Signer(self.keys, EVERY) if self.keys else "")

    def check_listen(self, listen: str, loopback: bool) -> None:
        """Refuse to serve a network unguarded, and find unusable files before a caller does."""
        if not loopback and self.is_private:
            why = "" if self.keys is None else f", since the keys include {ADMIT_ALL}"
            raise InvalidInputError(
                f"anyone who can reach {listen} could read and change everything{why}. Listen on "
                "127.0.0.1, give keys from `newsreel keys create` with --auth-keys-file, or pass "
                "--insecure if the network is trusted."
            )
        if self.tls is not None or self.ca_file is not None:
            self.credentials().ssl_context()
        if self.keys is None:
            return
        # This imports the library for tokens, which the first caller would otherwise wait for.
        self.peer_credentials().bearer()
        if self.keys.get().shortest_bytes < _STRONG_KEY_BYTES:
            log.warning("A key is short enough to guess. Make one with `newsreel keys create`.")
        if self.tls is None and not loopback:
            log.warning("Without TLS, tokens can be read on the network. Add --tls-cert-file.")


def _as_sent(origin: str) -> str:
    """A browser leaves out the scheme's usual port."""
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().rstrip("/"))

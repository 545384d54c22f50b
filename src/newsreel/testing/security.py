"""Keys, tokens and certificates for secured test servers."""

import os
import time
from pathlib import Path

from newsreel.model.selector import parse_selector
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.auth.tokens import Capability, Claims, Keys, new_key


class Secrets:
    """A signing key in `folder`, and with `tls` a certificate for loopback and its authority.

    Give it to a `BrokerProcess` or a `Cluster`. `tls` needs the package trustme.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keys: bool = True,
        tls: bool = True,
        mutual: bool = False,
    ) -> None:
        folder = Path(folder).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        self.keys, self.tls, self.mutual = keys, tls or mutual, mutual
        self.key = new_key()
        self.auth_keys_file = folder / "keys"
        self.auth_keys_file.write_text(f"{self.key}\n")
        self.ca_file = folder / "ca.pem"
        self.cert_file = folder / "cert.pem"
        self.key_file = folder / "key.pem"
        if self.tls:
            import trustme

            authority = trustme.CA()
            authority.cert_pem.write_to_path(str(self.ca_file))
            issued = authority.issue_cert("127.0.0.1", "::1", "localhost")
            issued.cert_chain_pems[0].write_to_path(str(self.cert_file))
            issued.private_key_pem.write_to_path(str(self.key_file))

    def token(self, capabilities: str = "all", selector: str = "", *, seconds: float = 3600) -> str:
        """With `seconds` below zero, it has expired."""
        return _sign(self.key, capabilities, selector, seconds)

    def forged_token(self) -> str:
        """One that claims everything, and was signed with another key."""
        return _sign(new_key(), "all,replicate", "", 3600)

    def credentials(self, token: str | None = None) -> Credentials:
        """With `token`, which may be "" for none; by default with one that allows everything."""
        return Credentials(
            token=self.token() if token is None and self.keys else token,
            ca_file=self.ca_file if self.tls else None,
            cert_file=self.cert_file if self.mutual else None,
            key_file=self.key_file if self.mutual else None,
        )

    def client_env(self, token: str | None = None) -> dict[str, str]:
        """The same credentials, as environment variables for a command."""
        return self.credentials(token).environment()

    def _server_args(self) -> list[str]:
        options = {
            "--auth-keys-file": self.keys and self.auth_keys_file,
            "--tls-cert-file": self.tls and self.cert_file,
            "--tls-key-file": self.tls and self.key_file,
            "--tls-ca-file": self.tls and self.ca_file,
            "--tls-client-ca-file": self.mutual and self.ca_file,
        }
        return [f"{option}={path}" for option, path in options.items() if path]


def _sign(key: str, capabilities: str, selector: str, seconds: float) -> str:
    claims = Claims(Capability.parse(capabilities), parse_selector(selector), time.time() + seconds)
    return Keys(key).sign(claims)

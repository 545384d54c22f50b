"""The options for tokens and TLS, which commands take on by a decorator.

Secrets themselves have variables and no flags, since anyone can list a process's arguments.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from newsreel.cli.common.options import UsageError, as_path, option_group, shared_option

if TYPE_CHECKING:
    from newsreel.gateway.port.security import Security


def _file(name: str, text: str) -> Any:
    return shared_option(name, "FILE", text, parser=as_path)


TokenFileOption = Annotated[
    Path | None, _file("token-file", "The token to show to brokers; or set NEWSREEL_TOKEN.")
]
KeysFileOption = Annotated[
    Path | None,
    _file("auth-keys-file", "The keys that sign and verify tokens; or set NEWSREEL_AUTH_KEYS."),
]
_CaOption = Annotated[
    Path | None, _file("tls-ca-file", "The authority that signed the brokers' certificates.")
]
_KeyOption = Annotated[Path | None, _file("tls-key-file", "The key of that certificate.")]


def _export_credentials(
    token_file: TokenFileOption = None,
    tls_ca_file: _CaOption = None,
    tls_cert_file: Annotated[
        Path | None, _file("tls-cert-file", "The certificate to show, for mutual TLS.")
    ] = None,
    tls_key_file: _KeyOption = None,
) -> None:
    """They go into the environment, where every client looks, in child processes too."""
    if tls_key_file and not tls_cert_file:
        raise UsageError("--tls-key-file means nothing without --tls-cert-file. Add that.")
    paths = {
        "NEWSREEL_TOKEN_FILE": token_file,
        "NEWSREEL_TLS_CA_FILE": tls_ca_file,
        "NEWSREEL_TLS_CERT_FILE": tls_cert_file,
        "NEWSREEL_TLS_KEY_FILE": tls_key_file,
    }
    for variable, path in paths.items():
        if path is not None:
            os.environ[variable] = str(path.expanduser().absolute())


def _security(
    auth_keys_file: KeysFileOption = None,
    tls_cert_file: Annotated[
        Path | None,
        _file("tls-cert-file", "Serve TLS with this certificate, and show it to other servers."),
    ] = None,
    tls_key_file: _KeyOption = None,
    tls_ca_file: _CaOption = None,
    tls_client_ca_file: Annotated[
        Path | None,
        _file("tls-client-ca-file", "Demand of every caller a certificate that this one signed."),
    ] = None,
    insecure: Annotated[
        bool,
        shared_option(
            "insecure", None, "Without keys, serve anyone who can connect, and not only this user."
        ),
    ] = False,
) -> "Security":
    from newsreel.gateway.port.security import Security

    return Security(
        # Set but empty is a secret that failed to load, and must not mean an open server.
        auth_keys=os.environ.get("NEWSREEL_AUTH_KEYS"),
        auth_keys_file=auth_keys_file,
        token=os.environ.get("NEWSREEL_TOKEN") or None,
        cert_file=tls_cert_file,
        key_file=tls_key_file,
        ca_file=tls_ca_file,
        client_ca_file=tls_client_ca_file,
        insecure=insecure,
    )


client_options = option_group(_export_credentials)
security_options = option_group(_security, into="security")

"""TLS contexts from PEM files, with errors that name the file at fault."""

import ssl
from pathlib import Path

from newsreel.model.errors import InvalidInputError
from newsreel.wire.auth.watched import Watched


def client_contexts(
    ca_file: Path | None, cert_file: Path | None, key_file: Path | None
) -> Watched[ssl.SSLContext]:
    """They trust `ca_file` alone, or without one the system's authorities."""
    system = ssl.get_default_verify_paths()
    trusted = [ca_file] if ca_file else [Path(one) for one in (system.cafile, system.capath) if one]
    return Watched(
        [*trusted, cert_file, key_file], lambda: _client_context(ca_file, cert_file, key_file)
    )


def _client_context(
    ca_file: Path | None, cert_file: Path | None, key_file: Path | None
) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file is None:
        context.load_default_certs()
    else:
        _trust(context, ca_file)
    if cert_file is not None:
        _identify(context, cert_file, key_file)
    return context


def server_context(
    cert_file: Path, key_file: Path | None, client_ca_file: Path | None
) -> ssl.SSLContext:
    """With `client_ca_file`, every caller must show a certificate that it signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # HTTP/2 is only for gRPC, whose clients offer nothing else. Browsers and curl offer both.
    context.set_alpn_protocols(["http/1.1", "h2"])
    _identify(context, cert_file, key_file)
    if client_ca_file is not None:
        context.verify_mode = ssl.CERT_REQUIRED
        _trust(context, client_ca_file)
    return context


def _trust(context: ssl.SSLContext, ca_file: Path) -> None:
    _check_readable(ca_file)
    try:
        context.load_verify_locations(ca_file)
    except OSError:
        raise InvalidInputError(
            f"{ca_file} holds no certificate. Give the authority's, in PEM form."
        ) from None


def _identify(context: ssl.SSLContext, cert_file: Path, key_file: Path | None) -> None:
    def refuse_to_prompt() -> str:
        raise InvalidInputError(
            f"the key in {key_file or cert_file} has a passphrase. Remove it with `openssl pkey`."
        )

    _check_readable(cert_file)
    _check_readable(key_file or cert_file)
    try:
        context.load_cert_chain(cert_file, key_file, refuse_to_prompt)
    except OSError:
        where = f"{cert_file} and {key_file} do" if key_file else f"{cert_file} does"
        raise InvalidInputError(
            f"{where} not hold a certificate and its own private key. Give both, in PEM form."
        ) from None


def _check_readable(path: Path) -> None:
    try:
        path.open("rb").close()
    except OSError as error:
        raise InvalidInputError(
            f"cannot read {path}: {error.strerror}. Check its name and its mode."
        ) from None

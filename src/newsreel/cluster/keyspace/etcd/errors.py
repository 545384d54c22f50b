"""What etcd's refusals mean, and what to do about each."""

import ssl

import aiohttp

from newsreel.cluster.keyspace.base import LeaseExpiredError
from newsreel.cluster.keyspace.etcd.messages import Failure, parse
from newsreel.model.errors import DiskError, LimitExceededError, NewsreelError, UnavailableError


class EtcdRefusedError(UnavailableError):
    """etcd answers, but not to these credentials. A running member waits for that to be mended."""


class LoginNeededError(EtcdRefusedError):
    """The token is missing or has expired. The request had no effect."""


class LoginDisabledError(EtcdRefusedError):
    """This etcd has no users."""


class HistoryGoneError(UnavailableError):
    """etcd does not have the revision that was asked for."""


class ReplyTooLargeError(LimitExceededError):
    """The gateway of etcd 3.4 passes on at most 4 MiB."""


class EndpointError(Exception):
    """One endpoint failed, where another may not."""

    def __init__(self, reason: str, *, maybe_applied: bool, passing: bool = False) -> None:
        super().__init__(reason)
        self.maybe_applied = maybe_applied
        # Such as an election: the same endpoint is worth asking again.
        self.passing = passing


_LOG_IN = "Give a user with --etcd-user, and its password in NEWSREEL_ETCD_PASSWORD."
_AGAIN = "Try again."
# etcd's own clients tell its errors apart by their text too, since many share a code.
_REFUSALS: list[tuple[str, type[NewsreelError], str]] = [
    ("lease not found", LeaseExpiredError, "Take a new lease."),
    ("has been compacted", HistoryGoneError, _AGAIN),
    ("future revision", HistoryGoneError, _AGAIN),
    ("received message larger than max", ReplyTooLargeError, "Ask for less."),
    ("request is too large", LimitExceededError, "Restore etcd's default --max-request-bytes."),
    ("too many operations", LimitExceededError, "Restore etcd's default --max-txn-ops."),
    ("space exceeded", DiskError, "Compact and defragment etcd, then disarm its alarm."),
    ("invalid auth token", LoginNeededError, _LOG_IN),
    ("user name is empty", LoginNeededError, _LOG_IN),
    ("revision of auth store is old", LoginNeededError, _LOG_IN),
    ("authentication is not enabled", LoginDisabledError, "Leave out the user."),
    ("authentication failed", EtcdRefusedError, "Check the user's name and password."),
    ("permission denied", EtcdRefusedError, "Grant the user readwrite on the cluster's prefix."),
    ("CommonName of client", EtcdRefusedError, "Use a certificate with no CN, and a password."),
]


def explain_reply(endpoint: str, status: int, body: bytes) -> Exception:
    failure = parse(body, Failure)
    reason = (failure and failure.reason) or body[:200].decode(errors="replace").strip()
    for text, error, remedy in _REFUSALS:
        if text in reason:
            return error(f"etcd at {endpoint} refused a request: {reason!r}. {remedy}")
    if "no leader" in reason or "too many requests" in reason:
        return EndpointError(reason, maybe_applied=False, passing=True)
    if "etcdserver:" in reason:
        return EndpointError(reason, maybe_applied=True, passing=True)
    if status == 503 and endpoint.startswith("https:"):
        hint = "its gateway logs in with etcd's own certificate, which must allow clientAuth"
    else:
        hint = "it must be etcd 3.4 or later, with enable-grpc-gateway on"
    return EndpointError(f"HTTP {status} {reason[:200]!r}; {hint}", maybe_applied=status != 404)


def explain_connection(endpoint: str, error: aiohttp.ClientError) -> EndpointError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = error.certificate_error
        detail = cause.verify_message if isinstance(cause, ssl.SSLCertVerificationError) else cause
        reason = f"its certificate is not trusted: {detail}; check --etcd-ca-file"
    elif isinstance(error, aiohttp.ClientSSLError):
        reason = f"TLS failed: {error.os_error}; check the scheme and --etcd-cert-file"
    elif isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        reason = "connection refused" if refused else error.strerror or repr(error.os_error)
    elif isinstance(error, aiohttp.ConnectionTimeoutError):
        reason = "timed out connecting"
    else:
        wish = "--etcd-cert-file" if endpoint.startswith("https:") else "https://"
        return EndpointError(
            f"the connection broke: {error}; if it always does, etcd may want {wish}",
            maybe_applied=True,
        )
    return EndpointError(reason, maybe_applied=False)

"""What stores across a network share: retries, resumed downloads, errors without secrets."""

import itertools
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from newsreel.model.errors import ArchivedError, BlobNotFoundError, StoreError
from newsreel.store.base import Pieces, not_found

T = TypeVar("T")


@dataclass(frozen=True)
class RetryPolicy:
    """A request is retried until `retries` or `retry_seconds` run out, whichever is first.

    While the store says that it is overloaded, only `overloaded_seconds` count.
    """

    retries: int = 6
    retry_seconds: float = 15.0
    # Under a client's default timeout, so that it hears the cause from its broker.
    overloaded_seconds: float = 20.0
    first_pause_seconds: float = 0.1
    longest_pause_seconds: float = 3.0
    connect_seconds: float = 5.0
    silence_seconds: float = 20.0
    # To send one part of a large file and hear back.
    upload_seconds: float = 120.0


RETRY_POLICY = RetryPolicy()

_ARCHIVED_CODES = ("InvalidObjectState", "BlobArchived", "BlobBeingRehydrated")
_SILENT = "it did not answer in time"
_BROKE = "the connection broke"
_CREDENTIALS = "Check the credentials"
_UNREACHABLE = "Check the endpoint and the network."
# The first that matches explains a failure. Clients and servers repeat keys, tokens and signed
# URLs in their messages, so none of their text is passed on but a status and an error code.
_CAUSES = (
    (
        r"NoSuchBucket|ContainerNotFound|InvalidBucketName|container does not exist",
        "its bucket or container does not exist",
        "Create it, or correct the URL.",
    ),
    (
        r"ExpiredToken|TokenRefreshRequired|has expired|time frame",
        "the credentials or the signed URL have expired",
        "Renew them.",
    ),
    (r"RequestTimeTooSkewed", "this machine's clock differs from the store's", "Set the clock."),
    (
        r"PermanentRedirect|AuthorizationHeaderMalformed|incorrectly configured region",
        "the bucket is in another region",
        "Name it with the option region.",
    ),
    (
        r"token request|TokenRequest|/latest/api/token|/oauth2/|credential.{0,20}(?:fail|error)",
        "no credentials could be obtained",
        f"{_CREDENTIALS} in the environment.",
    ),
    (
        r"status code: 40[13]",
        "access was refused",
        f"{_CREDENTIALS}, and that they may list, read and write there.",
    ),
    (r"status code: 404", "its bucket or container was not found", "Create it, or check the URL."),
    (r"status code: 412", "the file was replaced while it was read", "Read it again."),
    (r"status code: (?:5..|408|429)", "it is failing or overloaded", "Try again later."),
    (r"status code: \d{3}", "it refused the request", "Check the URL's options."),
    (
        r"empty path segment|illegal character sequence",
        "it holds a file whose name has '//', '..' or a control character",
        "Rename or remove that file.",
    ),
    (r"timed? ?out", _SILENT, _UNREACHABLE),
    (r"certificate", "its TLS certificate is not trusted", "Name its CA's file in SSL_CERT_FILE."),
    (
        r"dns error|lookup address|not known|NameResolution",
        "its host name is unknown",
        _UNREACHABLE,
    ),
    (r"refused|Could not connect", "the connection was refused", _UNREACHABLE),
    (r"connect|sending request|body|Incomplete", _BROKE, _UNREACHABLE),
)
# How the clients say that no connection was made at all.
_NOT_CONNECTED = re.compile(r"\(\s*Connect,|Connect ?[Tt]imeout|NewConnection|URLError")
# Names are the user's text, and might read like a cause. So does the setting "retry_timeout".
_NAMES = re.compile(
    r"https?://(?!\S*(?:/latest/api/token|/oauth2/))\S+|(?:at location|for path|path:|for key) \S+"
    r"|<(Key|Resource|BucketName|Prefix)>[^<]*|retry_timeout"
)


def explain(url: str, action: str, path: str, report: str) -> StoreError:
    """The error for a failed request, given a client's or a server's own `report` of it."""
    # Azure deletes in batches, whose failures are worded differently.
    report = _NAMES.sub("", report).replace("(code: ", "(status code: ")
    status = re.search(r"status code: (\d{3})", report)
    code = re.search(r"<Code>([A-Za-z.]{1,60})</Code>", report)
    if code and code[1] in _ARCHIVED_CODES:
        return ArchivedError(
            f"store {url} cannot {action} {path!r}: the file is in an archive tier ({code[1]}). "
            "Restore it to a tier that can be read at once, and change the bucket's lifecycle "
            "rule so that it spares files that are still needed.",
            path=path,
        )
    cause, remedy = next(
        ((cause, remedy) for sign, cause, remedy in _CAUSES if re.search(sign, report, re.I)),
        ("its answer was not understood", "Check that the endpoint is this kind of store."),
    )
    if action in ("read", "delete") and cause.endswith("was not found"):
        return not_found(url, path)
    details = " ".join(match[1] for match in (status, code) if match)
    cause += f" (HTTP {details})" if details else ""
    number = int(status[1]) if status else 0
    return StoreError(
        f"store {url} cannot {action} {path!r}: {cause}. {remedy}",
        http_status=number,
        temporary=is_overloaded(number)
        or (cause in (_SILENT, _BROKE) and not _NOT_CONNECTED.search(report)),
    )


def is_overloaded(http_status: int) -> bool:
    """Whether every cloud asks its clients to back off at this answer, and try again."""
    return http_status >= 500 or http_status in (408, 429)


def with_retries(request: Callable[[], T]) -> T:
    """Make a request that is safe to repeat, with a client that does not retry by itself."""
    policy, began, attempts = RETRY_POLICY, time.monotonic(), itertools.count()
    pause = policy.first_pause_seconds
    while True:
        try:
            return request()
        except StoreError as error:
            waited, overloaded = time.monotonic() - began, is_overloaded(error.http_status)
            unanswered = type(error) is StoreError and not error.http_status
            may_retry = next(attempts) < policy.retries and waited < policy.retry_seconds
            may_wait = overloaded and waited < policy.overloaded_seconds
            if not (may_wait or (may_retry and (overloaded or unanswered))):
                raise
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, policy.longest_pause_seconds)


def resumed(open_at: Callable[[int], Iterator[bytes]], start: int) -> Pieces:
    """A download that carries on where it broke off, for as long as each attempt gets further.

    Servers drop the connection of a reader that stalls.
    """
    while True:
        opened_at = start
        try:
            for piece in open_at(start):
                start += len(piece)
                yield piece
            return
        except StoreError as error:
            if start == opened_at or isinstance(error, BlobNotFoundError):
                raise


def skipping(pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
    """All but the first `size` bytes."""
    for piece in pieces:
        if size < len(piece):
            yield piece[size:]
        size = max(0, size - len(piece))

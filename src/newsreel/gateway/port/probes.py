"""The probes of liveness and readiness, which a server answers to anyone."""

from collections.abc import Callable

LIVE, READY = "/debug/live", "/debug/ready"

# An HTTP status, and a few words that name nothing: a probe needs no token.
Verdict = tuple[int, str]
Readiness = Callable[[], Verdict]

IS_READY: Verdict = (200, "ready")
NOT_READY: Verdict = (503, "not ready")


def answer(path: str, readiness: Verdict) -> Verdict:
    return (200, "alive") if path == LIVE else readiness

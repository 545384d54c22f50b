"""Errors that steer a client's retries. Callers of the client never see them."""

from newsreel.model.errors import NewsreelError, UnavailableError


class MovedError(UnavailableError):
    """The broker at `url` is the one to ask."""

    url: str


class InDoubtError(UnavailableError):
    """The request may or may not have taken effect."""


class UnfinishedError(InDoubtError):
    """The transaction is committed, and `journal` has yet to take its ACK."""

    journal: str


class OutOfOrderError(UnavailableError):
    """The append that this one must follow has not been applied."""


class JoinedError(UnavailableError):
    """Some of the appends that this one joins do not fit their table. Send each by itself.

    Neither it nor any that must follow it will ever be applied.
    """


class UncheckedError(UnavailableError):
    """The broker lacks the framing of this `table`, an encoded record, so its client must check."""

    table: bytes


class ForgottenError(UnavailableError):
    """The journal no longer remembers whether it applied this append."""


class StrandedError(UnavailableError):
    """Only other brokers hold the bytes. Being a subclass, it outranks a failure to reach those."""


def is_transient(error: NewsreelError) -> bool:
    return isinstance(error, UnavailableError) or getattr(error, "transient", False)


def for_caller(error: NewsreelError) -> NewsreelError:
    return UnavailableError(str(error)) if type(error).__module__ == __name__ else error

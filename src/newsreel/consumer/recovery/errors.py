"""How a shard's state can fail."""

from newsreel.model.errors import NewsreelError


class StateError(NewsreelError):
    """A shard's state store failed, or was used in a way that it cannot commit."""


class FencedError(StateError):
    """Another process has become the shard's primary, so this one can commit nothing more."""


class BrokenStoreError(StateError):
    """A query found the state store unfit for further use, so the shard must recover."""


class RecoveryError(StateError):
    """A shard has committed state that cannot be had, so it must not start.

    If bytes of a recovery log are at fault, they lie in `journal` from `begin` to `end`.
    """

    journal: str = ""
    begin: int = 0
    end: int = 0

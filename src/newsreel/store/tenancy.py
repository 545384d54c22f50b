"""One cluster at a time uses a store. Calls block.

The claim says which. Its brokers read it all the time, and use the store only while it is theirs.
Another cluster may take it under a higher term once they have said that they stopped, or have left
a question in the claim unanswered. No clocks are compared, and an idle cluster writes nothing.
The loss of the store is final only once the new holder has begun to write journals.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from newsreel.model.errors import (
    ArchivedError,
    ConflictError,
    DamagedDataError,
    InvalidInputError,
    StoreError,
)
from newsreel.store import notes
from newsreel.store.notes import ClusterClaim, PresenceNote
from newsreel.store.urls import local_folder

T = TypeVar("T")

POLL_SECONDS = 2.0
# A broker that was silent for long enough to lose the store reads the claim before any other call.
_TRUST_SECONDS = 2 * POLL_SECONDS
ANSWER_SECONDS = 3 * POLL_SECONDS
_LISTEN_SECONDS = 0.5
# It may have expired, or a broker that took itself for the last may have said that all stopped.
_CHECK_PRESENCE_SECONDS = 60.0


def holder_of(store: str) -> ClusterClaim | None:
    """The cluster whose store it is, as far as its notes can still be read."""
    if claim := _readable(notes.read_cluster_claim, store):
        return claim.holder
    presence = read_presence(store)
    return presence.claim.holder if presence else None


def last_writer_of(store: str) -> ClusterClaim | None:
    """The last of its holders that may have written journals."""
    claim = _readable(notes.read_cluster_claim, store)
    return (claim.last_writer or claim.holder) if claim else holder_of(store)


def read_presence(store: str) -> PresenceNote | None:
    return _readable(notes.read_presence, store)


def is_in_use(store: str, place: str = "") -> bool:
    """Whether a live cluster has the store. Unless that stopped cleanly, this asks it and waits.

    Whoever said that it runs at `place` is known to be dead.
    """
    before = read_presence(store)
    claim = _readable(notes.read_cluster_claim, store)
    if before and (claim is None or before.claim.term >= claim.term):
        if not before.running or before.place == place != "":
            return False
    elif claim is None:
        return False
    if claim:
        notes.write_cluster_claim(store, replace(claim, question=secrets.token_hex(8)))
    deadline = time.monotonic() + ANSWER_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_LISTEN_SECONDS)
        # With no claim to ask in, a live cluster shows by writing that again.
        if claim is None and _readable(notes.read_cluster_claim, store) is not None:
            return True
        if (presence := read_presence(store)) and presence != before:
            return presence.running
    return False


class _Verdict(NamedTuple):
    """Whether another store was in use `at` that time, when its notes were as `seen`."""

    in_use: bool
    at: float
    seen: tuple[ClusterClaim | None, PresenceNote | None]


class Tenancy:
    """A broker's hold on its cluster's store. `place` is that of `PresenceNote`."""

    def __init__(self, store: str, ours: ClusterClaim, place: str) -> None:
        self.store = store
        self.ours = ours.holder
        # None once this cluster is known to have begun to write.
        self.last_writer = ours.last_writer
        self.lost: ConflictError | None = None
        self._place = place
        self._folder = local_folder(store)
        self._confirmed_at = self._present_at = float("-inf")
        self._answered = ""
        self._verdicts: dict[str, _Verdict] = {}
        self._asking: dict[str, threading.Lock] = {}
        self._claiming = threading.Lock()

    def guard(self) -> None:
        """Raise StoreError unless the store is surely still ours."""
        if self.lost or time.monotonic() - self._confirmed_at > _TRUST_SECONDS:
            try:
                self.confirm()
            except ConflictError as error:
                raise StoreError(str(error)) from None
        self.require_mount()

    def require_mount(self) -> None:
        """Where a mount has gone, its empty folder would take uploads and pass for lost history."""
        if self._folder is not None and not (self._folder / notes.CLUSTER_PATH).exists():
            raise StoreError(
                f"the folder {self._folder} is no longer this cluster's store: it lacks "
                f"{notes.CLUSTER_PATH}. Mount the store again. If it is gone for good, "
                "make an empty file of that name to go on without its history."
            )

    def confirm(self) -> ClusterClaim:
        """Read the claim, and write it if it is gone. ConflictError if it is another cluster's."""
        if self.lost:
            raise self.lost.with_traceback(None)
        began = time.monotonic()
        claim = _readable(notes.read_cluster_claim, self.store)
        holder = claim or holder_of(self.store)
        if holder is None:
            self.require_mount()
        elif self._is_ours(holder):
            # Another of our brokers may have taken the store back.
            self.ours = replace(self.ours, term=max(self.ours.term, holder.term))
        elif not self.succeeds(holder):
            self.lost = ConflictError(
                f"another cluster has taken over the store {self.store}, so this one must not use "
                "it any more. Use that cluster instead. To go on from this data folder all the "
                "same, stop the other cluster, run `newsreel brokers accept-backup` on the "
                "folder, start it (with an empty etcd, if it has one) and run `newsreel journals "
                "restore`."
            )
            raise self.lost
        if claim is None or (self._is_ours(claim) and claim.last_writer is None):
            # A claim that is gone may have said that we had begun.
            self.last_writer = None
        # A question may have been written over our word that we have begun.
        if claim is None or self.succeeds(claim) or (claim.last_writer and not self.last_writer):
            with self._claiming:
                claim = replace(self.ours, last_writer=self.last_writer)
                notes.write_cluster_claim(self.store, claim)
        self._confirmed_at = began
        return claim

    def begin(self) -> None:
        """Call it before a journal is opened, restored or changed, to bar the last writer."""
        if self.last_writer is None:
            return
        self._confirmed_at = float("-inf")
        self.guard()
        with self._claiming:
            if self.last_writer is not None:
                notes.write_cluster_claim(self.store, self.ours)
                self.last_writer = None

    def take_back(self) -> ClusterClaim | None:
        """Our claim anew, if no holder since us has written. ConflictError while one runs."""
        if not self._may_take_back(_readable(notes.read_cluster_claim, self.store)):
            return None
        in_use = is_in_use(self.store)
        claim, presence = _readable(notes.read_cluster_claim, self.store), read_presence(self.store)
        # Our other brokers are at it too, and all come to the same claim.
        if claim and self._is_ours(claim):
            return claim
        if claim is None or not self._may_take_back(claim):
            return None
        if in_use and not (presence and self._is_ours(presence.claim)):
            raise ConflictError(
                f"another cluster has taken over the store {self.store} and is running, but has "
                "written no journal yet. If it was started by mistake, as without --etcd or with "
                "another --etcd-prefix, stop it and start this broker again."
            )
        writer = claim.last_writer
        if writer and self._is_ours(writer):
            writer = None
        ours = replace(self.ours, term=claim.term + 1, last_writer=writer)
        notes.write_cluster_claim(self.store, ours)
        return ours

    def _may_take_back(self, claim: ClusterClaim | None) -> bool:
        if claim is None or claim.id != self.ours.id:
            return False
        writer = claim.last_writer
        return self._is_ours(claim) or (
            writer is not None and (self._is_ours(writer) or self.succeeds(writer))
        )

    def _is_ours(self, claim: ClusterClaim) -> bool:
        return (claim.id, claim.token) == (self.ours.id, self.ours.token)

    def succeeds(self, other: ClusterClaim) -> bool:
        return other.id == self.ours.id and other.term < self.ours.term

    def attend(self) -> None:
        """Confirm, and see that the store shows this cluster as running."""
        claim, now = self.confirm(), time.monotonic()
        asked = claim.question not in ("", self._answered)
        if asked or now - self._present_at > _CHECK_PRESENCE_SECONDS:
            presence = PresenceNote(claim, True, self._place)
            if read_presence(self.store) != presence:
                notes.write_presence(self.store, presence)
            self._answered, self._present_at = claim.question, now

    def leave(self) -> None:
        """For the last broker to stop: the next cluster need not wait."""
        notes.write_presence(self.store, PresenceNote(self.confirm(), False, self._place))

    def require_vacant(self, store: str) -> None:
        """Refuse to write to a store that another live cluster has as its own."""
        if store == self.store:
            return
        verdict = self._verdicts.get(store)
        if verdict is None or verdict.in_use or time.monotonic() - verdict.at > _TRUST_SECONDS:
            verdict = self._examine(store)
        if verdict.in_use:
            raise InvalidInputError(
                f"{store} is the store of another cluster, which is running. To read its "
                "journals, mount them with `newsreel journals restore --read-only`. To write "
                "there, stop that cluster for good; or name another store."
            )

    def _examine(self, store: str) -> _Verdict:
        began = time.monotonic()
        claim = _readable(notes.read_cluster_claim, store)
        seen = (claim.holder if claim else None, presence := read_presence(store))
        holder = claim or (presence.claim if presence else None)
        with self._asking.setdefault(store, threading.Lock()):
            last = self._verdicts.get(store)
            if last and last.at > began:
                return last
            # Our own may have a second address. A cluster that came back would have answered the
            # question that we left, so notes that are as they were need no new one.
            vacant = holder is None or self._is_ours(holder)
            vacant = vacant or (last is not None and not last.in_use and last.seen == seen)
            in_use = not vacant and is_in_use(store)
            verdict = self._verdicts[store] = _Verdict(in_use, time.monotonic(), seen)
        return verdict


def _readable(read: Callable[[str], T | None], store: str) -> T | None:
    with contextlib.suppress(ArchivedError, DamagedDataError):
        return read(store)
    return None

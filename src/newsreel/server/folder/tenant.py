"""Ties a broker to one cluster and that cluster to its store, from its start to its stop."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from newsreel.broker.context import Context
from newsreel.broker.storage.calls import Threads
from newsreel.cluster.keyspace.base import Keyspace, Put
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.model import envelope
from newsreel.model.errors import ConflictError, InvalidInputError, NewsreelError, StoreError
from newsreel.server.folder.identity import Identity, boot_id
from newsreel.server.tasks import Tasks
from newsreel.store import notes, tenancy
from newsreel.store.notes import ClusterClaim
from newsreel.store.urls import local_folder

log = logging.getLogger(__name__)

CLUSTER_KEY = "cluster"
# A cluster's founder marks the store just after it wins the keyspace.
_FOUNDER_TIMEOUT_SECONDS = 5.0
# After a wipe of etcd, running brokers say within this time which cluster it holds.
_WIPE_TIMEOUT_SECONDS = 3.0
# For a call that a start or a stop can do without.
_STORE_TIMEOUT_SECONDS = 2.0
_RETRY_SECONDS = 0.2


class ClusterRecord(msgspec.Struct, frozen=True):
    """It has the fields of its `ClusterClaim`. `store` was last found to have that claim.

    Only a cluster that release 0.1.0 founded has no `token`.
    """

    id: str
    founder: str
    term: int = 0
    token: str = ""
    store: str = ""
    last_writer: ClusterClaim | None = None

    @property
    def claim(self) -> ClusterClaim:
        return ClusterClaim(self.id, self.term, self.token, last_writer=self.last_writer)


class Tenant:
    """`known` says that the folder has used this store before, and `inside` that it holds it.

    A `worker` leaves it to the first broker of its `serve` to speak for both.
    """

    cluster: ClusterRecord
    hold: tenancy.Tenancy

    def __init__(
        self,
        folder: Path,
        identity: Identity,
        keyspace: Keyspace,
        store: str,
        *,
        known: bool,
        inside: bool,
        worker: bool,
    ) -> None:
        self._folder, self._identity = folder, identity
        self._keyspace, self._store = keyspace, store
        self._known, self._inside, self._worker = known, inside, worker
        self.alone = not (identity.uses_etcd or worker)
        status = folder.stat()
        self._place = f"{boot_id()}/{status.st_dev}/{status.st_ino}" if self.alone else ""
        self._found_vacant = self._took_back = False
        self._threads = Threads(2)

    async def enter(self) -> None:
        """Found the keyspace's cluster, or check that we and the store belong to it."""
        while (entry := await self._keyspace.get(CLUSTER_KEY)) is None:
            await self._found()
        cluster = envelope.decode(entry.value, ClusterRecord, f"the keyspace's key {CLUSTER_KEY!r}")
        if self._identity.cluster not in ("", cluster.id):
            raise InvalidInputError(
                f"the data folder {self._folder} is from another cluster "
                f"({self._identity.cluster}) than this keyspace ({cluster.id}). Check --etcd and "
                "--etcd-prefix, or use a new --data."
            )
        self._adopt(cluster)
        try:
            await self._hold_store()
        except ConflictError:
            if not self.hold.lost or not (claim := await self._threads.run(self.hold.take_back)):
                raise
            log.warning("Took %s back from a cluster that wrote no journal.", self._store)
            self._found_vacant = self._took_back = True
            self._adopt(replace(self.cluster, term=claim.term, last_writer=claim.last_writer))
            await self._hold_store()
        self.cluster = self._as_held()
        if self._identity.uses_etcd:
            self.cluster = replace(self.cluster, store=self._store)
        if self.cluster != cluster:
            await self._record(self.cluster, entry.revision)

    async def _hold_store(self) -> None:
        if not self._known:
            await self._check_store()
        if self.alone and not self._inside:
            await self._take_from_copies()
        elif self._known:
            # The store may be failing, and then its guard holds back every other call too.
            with contextlib.suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_STORE_TIMEOUT_SECONDS):
                    await self._threads.run(self.hold.confirm)

    def _as_held(self) -> ClusterRecord:
        return replace(self.cluster, term=self.hold.ours.term, last_writer=self.hold.last_writer)

    def keep_recorded(self, mirror: Mirror) -> Coroutine[Any, Any, None]:
        """After a wipe of etcd, say again which cluster it holds. Call before the mirror runs."""
        table = mirror.key_range(CLUSTER_KEY, ClusterRecord)

        async def keep() -> None:
            while True:
                await asyncio.sleep(1)
                if "" not in table.entries:
                    with contextlib.suppress(NewsreelError):
                        await self._record(self.cluster, 0)
                elif "" in table and table[""].value.id != self.cluster.id:
                    raise InvalidInputError(
                        "etcd now holds another cluster than the one that this broker joined. "
                        "Check --etcd and --etcd-prefix."
                    )

        return keep()

    @contextlib.asynccontextmanager
    async def holding(self, tasks: Tasks, context: Context) -> AsyncIterator[None]:
        """Answer for the store meanwhile. If another cluster takes it, `tasks` fail."""
        attending = tasks.start(self._attend(context))
        try:
            yield
        except NewsreelError as error:
            # That the broker then could not store its spools is not the cause.
            raise self.hold.lost or error from None
        attending.cancel()
        with contextlib.suppress(NewsreelError, TimeoutError):
            async with asyncio.timeout(_STORE_TIMEOUT_SECONDS):
                await context.mirror.catch_up()
                if not (self._worker or context.members.entries):
                    await self._threads.run(self.hold.leave)

    async def _attend(self, context: Context) -> None:
        while True:
            try:
                await self._threads.run(self.hold.confirm if self._worker else self.hold.attend)
            except ConflictError:
                raise
            except NewsreelError as error:
                context.warn("keep the cluster's claim on its store", error)
            await asyncio.sleep(tenancy.POLL_SECONDS)

    async def _found(self) -> None:
        holder = await self._threads.run(lambda: tenancy.holder_of(self._store))
        cluster = self._identity.cluster or (holder.id if holder else secrets.token_hex(8))
        if holder and holder.id != cluster:
            raise self._wrong_store()
        if holder and await self._is_in_use():
            deadline = time.monotonic() + _WIPE_TIMEOUT_SECONDS * self._identity.uses_etcd
            while await self._keyspace.get(CLUSTER_KEY) is None:
                if time.monotonic() > deadline:
                    raise self._in_use()
                await asyncio.sleep(_RETRY_SECONDS)
            return
        term = holder.term + 1 if holder else 1
        record = ClusterRecord(cluster, self._identity.folder, term, secrets.token_hex(8))
        if holder:
            writer = await self._threads.run(lambda: tenancy.last_writer_of(self._store))
            record = replace(record, last_writer=writer)
        self._found_vacant = True
        if await self._record(record, 0) and holder:
            log.warning(
                "%s is the store of an earlier cluster, whose journals this keyspace does not "
                "know. To have them back, run `newsreel journals restore`.",
                self._store,
            )

    async def _check_store(self) -> None:
        """For a store that this folder has not used before."""
        store, cluster, is_new = self._store, self.cluster, self._identity.store is None
        founding = is_new and cluster.founder == self._identity.folder
        # A bucket's notes may expire, but the same path on two machines may be two folders.
        is_ours = founding or (cluster.store == store and local_folder(store) is None)
        deadline = time.monotonic() + _FOUNDER_TIMEOUT_SECONDS * is_new
        while True:
            holder = await self._threads.run(lambda: tenancy.holder_of(store))
            if holder is None and is_ours:
                await self._threads.run(lambda: notes.write_cluster_claim(store, cluster.claim))
                return
            if holder is not None and holder.id == cluster.id:
                break
            if time.monotonic() > deadline:
                raise self._wrong_store()
            await asyncio.sleep(_RETRY_SECONDS)
        # We may have been restored from a copy of it. Or our founder is about to take it.
        if self.hold.succeeds(holder) and await self._is_in_use():
            presence = await self._threads.run(lambda: tenancy.read_presence(store))
            if presence is None or presence.claim.token != cluster.token:
                raise self._in_use()
        await self._threads.run(self.hold.confirm)

    async def _take_from_copies(self) -> None:
        """A copy of this folder has the same keyspace, so only a new term tells the two apart."""
        await self._threads.run(self.hold.confirm)
        presence = await self._threads.run(lambda: tenancy.read_presence(self._store))
        moved = presence is None or presence.place != self._place
        if self._took_back or (moved and not self._found_vacant):
            if presence and await self._is_in_use():
                raise self._in_use()
            held = self._as_held()
            cluster = replace(held, term=held.term + 1, token=secrets.token_hex(8))
            await self._record(cluster, None)
            self._adopt(cluster)
        # A store that only refuses writes must not keep its journals from being read.
        with contextlib.suppress(StoreError):
            await self._threads.run(self.hold.attend)

    async def _is_in_use(self) -> bool:
        if self._found_vacant:
            return False
        in_use = await self._threads.run(lambda: tenancy.is_in_use(self._store, self._place))
        self._found_vacant = not in_use
        return in_use

    def _adopt(self, cluster: ClusterRecord) -> None:
        self.cluster = cluster
        self.hold = tenancy.Tenancy(self._store, cluster.claim, self._place)

    async def _record(self, cluster: ClusterRecord, revision: int | None) -> bool:
        expect = {} if revision is None else {CLUSTER_KEY: revision}
        put = Put(CLUSTER_KEY, envelope.encode(cluster))
        return await self._keyspace.transact(expect, [put]) is not None

    def _wrong_store(self) -> InvalidInputError:
        return InvalidInputError(
            f"{self._store} is not this cluster's store: it lacks the cluster's mark, so its "
            "journals' files are elsewhere. Give every broker the same shared --store. "
            "To move a store, first copy all of it, its .newsreel folder too."
        )

    def _in_use(self) -> ConflictError:
        return ConflictError(
            f"{self._store} is the store of another cluster, which is running, and two must not "
            "share one. To join that cluster, give this broker its --etcd and --etcd-prefix. To "
            "replace it, stop it first. Otherwise name another --store, and a new --data."
        )

"""Puts one broker together: its folder, keyspace, workers and port."""

import asyncio
import contextlib
import functools
import re
import secrets
import socket
import time
from collections.abc import Callable

from msgspec.structs import replace

from newsreel.broker.broker import Broker
from newsreel.broker.context import Context, Settings
from newsreel.broker.server.connection import Connection
from newsreel.broker.server.gate import Gate
from newsreel.broker.server.inside import Inside
from newsreel.broker.server.staging import Staging
from newsreel.broker.spool.disk import FolderDisk
from newsreel.broker.spool.recovery import recover_all
from newsreel.broker.spool.wal import WriteAheadLog, may_hold_spools
from newsreel.broker.storage.upkeep import Upkeep
from newsreel.client.folder import announce
from newsreel.cluster.keyspace.base import Keyspace
from newsreel.cluster.keyspace.mirror import Mirror
from newsreel.cluster.keyspace.sqlite import SqliteKeyspace
from newsreel.cluster.membership import Member
from newsreel.gateway.broker_port import broker_port, import_adapters
from newsreel.gateway.port.listener import bind
from newsreel.model.errors import DiskError, InvalidInputError, StoreError, UnavailableError
from newsreel.model.table import TableRecord
from newsreel.server.config import BrokerConfig, addresses_of, host_and_port
from newsreel.server.folder.generation import Generation, KeyspaceWitness, StoreWitness, Witness
from newsreel.server.folder.identity import (
    KEYSPACE_FILE,
    Identity,
    boot_id,
    load_identity,
    lock_folder,
    read_identity,
    save_identity,
)
from newsreel.server.folder.tenant import ClusterRecord, Tenant
from newsreel.server.process import collect_rarely, run_server, stop_on_signal
from newsreel.server.tasks import Tasks, retry_while_unavailable
from newsreel.server.workers.keyspace_pipe import borrowed_keyspace
from newsreel.server.workers.supervisor import run_workers, unfinished_workers
from newsreel.store.policy import StorePolicy
from newsreel.store.tenancy import Tenancy
from newsreel.store.urls import local_folder, normalise

# With nobody to take its place, a broker that stalls or whose laptop sleeps should keep it.
_SOLE_BROKER_LEASE_SECONDS = 365 * 86400.0
# The loop needs the GIL several times for one append, while other threads list and upload.
_SWITCH_SECONDS = 0.0005


def run_broker_process(
    config: BrokerConfig, stop: asyncio.Event, on_ready: Callable[[str], None]
) -> None:
    """As `run_broker`, in a process that does nothing else. SIGTERM and SIGINT set `stop`."""
    if not config.embedded:
        import_adapters()

    async def serve() -> None:
        collect_rarely(asyncio.get_running_loop())
        stop_on_signal(stop)
        await run_broker(config, stop, on_ready)

    run_server(serve(), switch_seconds=_SWITCH_SECONDS)


async def run_broker(
    config: BrokerConfig, stop: asyncio.Event, on_ready: Callable[[str], None]
) -> None:
    """Serve until `stop` is set, then drain."""
    try:
        async with contextlib.AsyncExitStack() as stack:
            await _run(config, stack, stop, on_ready)
    except OSError as error:
        raise DiskError(
            f"cannot use the data folder {config.data}: {error.strerror or error}. "
            "Make it writable and free some space, or choose another with --data."
        ) from error


async def _run(
    config: BrokerConfig,
    stack: contextlib.AsyncExitStack,
    stop: asyncio.Event,
    on_ready: Callable[[str], None],
) -> None:
    data = config.data.absolute()
    if config.file_root is not None and not config.file_root.is_dir():
        raise InvalidInputError(f"--file-root {config.file_root} is not a folder. Make it first.")
    listener = stack.enter_context(bind(*host_and_port("--listen", config.listen)))
    url, local_url, loopback = addresses_of(listener, config.advertise, config.security)
    await stack.enter_async_context(lock_folder(data))
    unfinished = unfinished_workers(data)
    has_spools = bool(unfinished) or may_hold_spools(data / "spool")
    former = read_identity(data)
    identity = load_identity(data, config.id, bool(config.etcd), has_spools)
    if config.embedded and unfinished:
        raise InvalidInputError(
            f"workers of `newsreel serve` left unstored bytes in {data}. Run "
            "`newsreel serve` on that folder again, with any --workers, and it stores them."
        )
    wal = WriteAheadLog(FolderDisk(data / "spool", boot_id()))
    staging = Staging(data / "staging", config.max_append, config.max_staged)
    staging.folder.mkdir(0o700, exist_ok=True)
    spools = recover_all(wal)

    own_store = normalise(data / "store")
    store = normalise(config.store) if config.store else identity.store or own_store
    keyspace = await retry_while_unavailable(lambda: _open_keyspace(config, stack), stop)
    # The folder's own store is remembered by no path, so that the folder can be moved.
    remembered = "" if store == own_store and not config.etcd else store
    tenant, generation = await _enter(config, identity, keyspace, store, remembered, stop)

    me = _member(config, identity, url)
    mirror = Mirror(keyspace)
    broker = Broker(mirror, me, wal, _settings(config, tenant.hold, staging))
    broker.catalog.layout_checks.append(functools.partial(_check_consumers, keyspace, broker))
    peer = broker.context.settings.peer_credentials
    broker.coordinators.credentials = Inside(
        url=url, native=functools.partial(Connection, broker), tls=peer, current=peer.bearer
    )
    upkeep = Upkeep(broker)
    tasks = Tasks(stack)
    tasks.start(tenant.keep_recorded(mirror))
    tasks.start(mirror.run())
    await mirror.ready()
    if config.etcd and _had_other_brokers(broker.context, tenant.cluster, former or identity):
        broker.context.size.saw_replicas(2)
    await stack.enter_async_context(tenant.holding(tasks, broker.context))
    await stack.enter_async_context(generation.advancing(tasks, broker, tenant.alone))
    # They join first, so that the address which users know answers only once all do.
    await stack.enter_async_context(run_workers(config, me, store, mirror, stop))
    await broker.join(spools)
    tasks.start(broker.run())
    tasks.start(upkeep.run())
    tasks.start(broker.context.gate.run())

    async with contextlib.AsyncExitStack() as serving:
        serving.push_async_callback(broker.close)
        port = broker_port(
            serving,
            broker,
            tenant.cluster.id,
            config.security,
            loopback=loopback,
            is_stopping=stop.is_set,
            max_connections=config.max_connections,
            # A command is waiting for this start. In another broker, loading would stall appends.
            lazy=config.embedded,
        )
        await port.open(listener)
        stack.callback(port.close)
        # Answers that were gathered in this turn of the loop leave at its end.
        stack.push_async_callback(asyncio.sleep, 0)
        if not config.etcd:
            # The command that started it would otherwise read half of what a crash interrupted.
            await broker.coordinators.settle()
        with announce(data, local_url):
            on_ready(url if config.advertise else local_url)
            await tasks.run_until(stop)
        deadline = time.monotonic() + config.drain_seconds
        await broker.drain(config.drain_seconds)
        await upkeep.finish(deadline - time.monotonic())


async def _check_consumers(
    keyspace: Keyspace, broker: Broker, old: TableRecord, new: TableRecord
) -> None:
    # Few brokers ever need these, and a command is waiting for an embedded one to start.
    from newsreel.consumer.coordination.keys import consumer_keys
    from newsreel.consumer.coordination.layout import check_consumers_follow

    await check_consumers_follow(consumer_keys(keyspace), broker.catalog.tables.heads, old, new)


async def _enter(
    config: BrokerConfig,
    identity: Identity,
    keyspace: Keyspace,
    store: str,
    remembered: str,
    stop: asyncio.Event,
) -> tuple[Tenant, Generation]:
    """Refuse an old copy of the folder, another cluster's keyspace, or a store that is not ours."""
    folder, store_folder = config.data.absolute(), local_folder(store)
    data = folder if config.worker is None else folder.parents[1]
    known = identity.store == remembered
    inside = not config.etcd and bool(
        store_folder and store_folder.resolve().is_relative_to(data.resolve())
    )
    worker = config.worker is not None
    tenant = Tenant(folder, identity, keyspace, store, known=known, inside=inside, worker=worker)
    witness: Witness = KeyspaceWitness(keyspace, identity.folder)
    if not config.etcd:
        witness = StoreWitness(store, identity.folder, lambda: tenant.hold.guard())
    generation = Generation(folder, data, witness, inside=inside)

    async def enter() -> None:
        try:
            await generation.check()
            await tenant.enter()
        except StoreError as error:
            # A store that has worked before may be starting too. A command would rather be told.
            if known and not config.embedded:
                raise UnavailableError(str(error)) from error
            raise

    await retry_while_unavailable(enter, stop)
    joined = replace(identity, cluster=tenant.cluster.id, store=remembered)
    if joined != identity:
        save_identity(folder, joined)
    return tenant, generation


def _had_other_brokers(context: Context, cluster: ClusterRecord, former: Identity) -> bool:
    """Release 0.1.0 recorded no size, and a drain of all its brokers leaves routes of one.

    `former` is the folder's identity from before this start, which may have changed its id.
    """
    me = context.membership.member
    if cluster.token:
        return False
    if me.disk != cluster.founder:
        return True
    if me.folder != me.disk:
        return False  # A worker leaves the rest to its first broker.
    ours = re.compile(rf"({re.escape(me.id)}|{re.escape(former.broker)})(\.\d+)?")
    routed = {member for row in context.assignments.values() for member in row.value.members}
    return not all(map(ours.fullmatch, routed))


def _member(config: BrokerConfig, identity: Identity, url: str) -> Member:
    host, worker = config.host or socket.gethostname(), config.worker
    return Member(
        *(identity.broker, config.zone, host, url, identity.folder, secrets.token_hex(8)),
        draining=worker is not None and worker.retiring,
        disk=identity.folder if worker is None else worker.disk,
    )


def _settings(config: BrokerConfig, tenancy: Tenancy, staging: Staging) -> Settings:
    policy = StorePolicy(tenancy.store, config.allow_stores, config.file_root)
    policy.confine_folders()
    return Settings(
        tenancy.store,
        staging,
        config.lease_seconds if config.etcd else _SOLE_BROKER_LEASE_SECONDS,
        config.max_unstored,
        tenancy,
        policy,
        Gate(config.security.keys),
        config.security.peer_credentials(),
    )


async def _open_keyspace(config: BrokerConfig, stack: contextlib.AsyncExitStack) -> Keyspace:
    keyspace: Keyspace
    if config.etcd is not None:
        from newsreel.cluster.keyspace.etcd.client import EtcdKeyspace

        keyspace = await EtcdKeyspace.open(config.etcd)
    elif config.worker is not None:
        pipe = socket.socket(fileno=config.worker.pipe)
        return await stack.enter_async_context(borrowed_keyspace(pipe))
    else:
        keyspace = await SqliteKeyspace.open(config.data.absolute() / KEYSPACE_FILE)
    stack.push_async_callback(keyspace.close)
    return keyspace

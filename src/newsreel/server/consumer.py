"""Puts one consumer process together: its folder, keys, shards and port."""

import asyncio
import contextlib
import errno
import fcntl
import hashlib
import itertools
import re
import secrets
import shutil
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from newsreel.client.journals import JournalClient
from newsreel.cluster.keyspace.base import Keyspace
from newsreel.cluster.membership import Member
from newsreel.consumer.coordination.host import Host
from newsreel.consumer.coordination.keys import open_keys
from newsreel.consumer.definition import Definition
from newsreel.consumer.runtime.clock import Clock
from newsreel.gateway.consumer_port import consumer_port
from newsreel.gateway.port.listener import bind
from newsreel.model.errors import DiskError
from newsreel.server.config import ConsumerConfig as ConsumerConfig
from newsreel.server.config import addresses_of, host_and_port
from newsreel.server.process import run_server, stop_on_signal
from newsreel.server.tasks import Tasks, retry_while_unavailable

# With no --listen, each process of a machine takes the first of these that is free.
_USUAL_PORTS = range(8090, 8190)
_CLOSE_SECONDS = 0.5
# The loop needs the GIL several times for each commit, while shards' threads are busy.
_SWITCH_SECONDS = 0.001


class Consumer(NamedTuple):
    host: Host
    url: str
    tasks: Tasks


def run_consumer_process(
    definition: Definition, config: ConsumerConfig, on_ready: Callable[[str], None]
) -> None:
    """Run shards until SIGTERM or SIGINT, in a process that does nothing else."""

    async def serve() -> None:
        stop = asyncio.Event()
        if config.etcd:
            stop_on_signal(stop)  # It also ends the wait for etcd.
        async with open_consumer(definition, config, stop) as consumer:
            stop_on_signal(stop)
            on_ready(consumer.url)
            await consumer.tasks.run_until(stop)
            # A second Ctrl-C does not wait for the hand-over.
            asyncio.get_running_loop().remove_signal_handler(signal.SIGINT)

    run_server(serve(), switch_seconds=_SWITCH_SECONDS)


@contextlib.asynccontextmanager
async def open_consumer(
    definition: Definition,
    config: ConsumerConfig,
    stop: asyncio.Event | None = None,
    clock: Clock | None = None,
) -> AsyncIterator[Consumer]:
    """Runs shards and answers queries. Leaving the block without an error hands the shards over.

    Given `stop`, it waits for brokers or an etcd that are still starting, unless that is set.
    """
    async with contextlib.AsyncExitStack() as stack:
        security = config.security
        listener = stack.enter_context(_bind(config.listen))
        url, loopback = _address(config, listener)
        scratch, folder_id = stack.enter_context(_own_folder(config.folder / definition.name))
        client = JournalClient(config.broker, zone=config.zone, credentials=security.credentials())
        stack.push_async_callback(_close, client)

        def enter_keys() -> Awaitable[Keyspace]:
            return stack.enter_async_context(open_keys(client, config.etcd))

        keys = await (retry_while_unavailable(enter_keys, stop) if stop else enter_keys())

        machine = config.host or socket.gethostname()
        id = config.id or f"{re.sub(r'[^A-Za-z0-9.-]', '-', machine)[:100]}-{folder_id[:6]}"
        me = Member(id, config.zone, machine, url, folder_id, secrets.token_hex(8))
        host = Host(definition, client, keys, me, scratch, config.lease_seconds, clock or Clock())
        tasks = Tasks(stack)
        tasks.start(host.mirror.run())
        await (retry_while_unavailable(host.join, stop) if stop else host.join())
        tasks.start(host.run())

        async with consumer_port(host, listener, security, loopback=loopback, folder=scratch):
            yield Consumer(host, url, tasks)
            await host.drain(config.drain_seconds)


async def _close(client: JournalClient) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(client.close(), _CLOSE_SECONDS)


def _bind(listen: str | None) -> socket.socket:
    if listen is not None:
        return bind(*host_and_port("--listen", listen))
    for port in _USUAL_PORTS:
        try:
            # This listens at once. Until then, two processes could both bind one port.
            return socket.create_server(("127.0.0.1", port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                break
    return bind("127.0.0.1", 0)


def _address(config: ConsumerConfig, listener: socket.socket) -> tuple[str, bool]:
    """Where the other processes reach this one, and whether only this machine can."""
    url, _, loopback = addresses_of(listener, config.advertise, config.security)
    return url, loopback


@contextlib.contextmanager
def _own_folder(parent: Path) -> Iterator[tuple[Path, str]]:
    """Empty scratch space that no other process uses, and an id that a restart finds again."""
    with contextlib.ExitStack() as stack:
        try:
            for number in itertools.count():
                slot = parent / f"process-{number}"
                # The data folder may be among those that are missing.
                for folder in (*reversed(slot.parents), slot):
                    folder.mkdir(0o700, exist_ok=True)
                lock = stack.enter_context((slot / "lock").open("a+b"))
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
            if not lock.tell():
                lock.write(secrets.token_hex(8).encode())
                lock.flush()
            lock.seek(0)
            # Machines that were cloned with this folder must not take each other for predecessors.
            seed = lock.read() + f"{socket.gethostname()}:{slot}".encode(errors="replace")
            scratch = slot / "shards"
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise DiskError(
                f"cannot use the folder {parent}: {error.strerror}. Choose another with --dir."
            ) from None
        yield scratch, hashlib.sha256(seed).hexdigest()[:16]

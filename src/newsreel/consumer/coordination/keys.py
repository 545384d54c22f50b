"""Reaching the consumers' keys: in etcd, or through the brokers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from newsreel.client.journals import JournalClient, source_of
from newsreel.client.router import Attempts, Router
from newsreel.cluster.keyspace.base import Keyspace, LeaseExpiredError
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.cluster.keyspace.scoped import ScopedKeyspace
from newsreel.cluster.keyspace.served import CONSUMERS, RemoteKeyspace
from newsreel.model.errors import InvalidInputError, NewsreelError, UnavailableError
from newsreel.wire import messages as wire
from newsreel.wire.errors import is_transient


@contextlib.asynccontextmanager
async def open_keys(client: JournalClient, etcd: EtcdConfig | None) -> AsyncIterator[Keyspace]:
    """The keys of all applications."""
    if etcd is None:
        # Unlike a call for keys, this one tries each broker in turn, and waits for one to start.
        await client.brokers()
        yield keys_through(client)
        return
    from newsreel.cluster.keyspace.etcd.client import EtcdKeyspace

    whole = await EtcdKeyspace.open(etcd)
    try:
        yield consumer_keys(whole)
    finally:
        await whole.close()


def consumer_keys(whole: Keyspace) -> Keyspace:
    """The keys of all applications, within a cluster's whole keyspace."""
    return ScopedKeyspace(whole, CONSUMERS)


def application_keys(keys: Keyspace, application: str) -> Keyspace:
    return ScopedKeyspace(keys, f"{application}/")


def keys_through(client: JournalClient) -> Keyspace:
    router = source_of(client)
    if not isinstance(router, Router):
        raise InvalidInputError(
            "shards need brokers, and a store's URL is named. Use --broker URL."
        )

    async def send(request: bytes, writes: bool, seconds: float) -> bytes:
        url = router.url_for("")
        try:
            async with asyncio.timeout(seconds):
                link = await Attempts(router, "").link()
                return await link.call(wire.ConsumerKeys(0, request, writes), bytes)
        except TimeoutError:
            error: NewsreelError = UnavailableError(
                f"the broker at {url} did not answer within {seconds:g} s. Check its log."
            )
        except NewsreelError as refusal:
            if not is_transient(refusal):
                raise
            error = (
                refusal
                if isinstance(refusal, LeaseExpiredError)
                else UnavailableError(str(refusal))
            )
        router.avoid("", url)
        raise error

    return RemoteKeyspace(send)

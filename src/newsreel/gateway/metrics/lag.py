"""How far readers are behind. A broker reports it, so it shows while they are down."""

import asyncio
import collections
import logging

from newsreel.client.counts import Lag
from newsreel.cluster.keyspace.base import Keyspace
from newsreel.gateway.doors import Doors
from newsreel.gateway.metrics.scrape import Scrape, Values, known
from newsreel.model.errors import NewsreelError
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.auth.tokens import Capability

log = logging.getLogger(__name__)

# Well inside Prometheus's 10 s, so that the other metrics arrive while etcd is down.
_TIMEOUT_SECONDS = 6.0


class LagMetrics:
    """`credentials` are the broker's own: a scraper's token need not be able to read."""

    def __init__(self, keyspace: Keyspace, doors: Doors, credentials: Credentials) -> None:
        self._keyspace = keyspace
        self._doors = doors
        self._credentials = credentials

    async def gather(self, scrape: Scrape) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                is_known = await self._gather(scrape)
        except (NewsreelError, TimeoutError) as error:
            log.debug("Cannot measure lag: %r", error)
            is_known = False
        scrape.gauge("newsreel_lag_known", "0 if this scrape could not measure lag.", is_known)

    async def _gather(self, scrape: Scrape) -> bool:
        """False if a shard or group is left out, since one of its sources gave no head."""
        from newsreel.consumer.coordination.catalog import add_lag, list_shards
        from newsreel.consumer.coordination.keys import consumer_keys
        from newsreel.gateway.metrics.groups import group_metrics
        from newsreel.gateway.metrics.pipelines import pipeline_metrics
        from newsreel.tables.pipeline_status import pipeline_statuses

        shards = await list_shards(consumer_keys(self._keyspace))
        states = collections.Counter((one.application, one.state) for one in shards)
        scrape.gauge("newsreel_shards", "Shards in each state.", states, "application", "state")
        authorization = f"Bearer {self._credentials.bearer()}"
        async with self._doors.enter(authorization, Capability.READ) as caller:
            enabled = [one for one in shards if not one.spec.disable]
            await add_lag(caller.client, enabled)
            lags = {(one.application, one.id): one.lag for one in enabled if one.lag is not None}
            _shard_metrics(scrape, lags)
            pipelines = await pipeline_statuses(caller.client)
            pipeline_metrics(scrape, pipelines)
            knows_groups = await group_metrics(scrape, caller.client)
        return knows_groups and all(one.lag is not None for one in enabled)


def _shard_metrics(scrape: Scrape, lags: dict[tuple[str, str], Lag]) -> None:
    gauges: dict[str, tuple[str, Values]] = {
        "newsreel_shard_lag_bytes": (
            "Bytes of its sources that an enabled shard has yet to read.",
            {shard: lag.bytes for shard, lag in lags.items()},
        ),
        "newsreel_shard_lag_records": (
            "The committed records among them.",
            known({shard: lag.records for shard, lag in lags.items()}),
        ),
        "newsreel_shard_lag_seconds": (
            "The age of the oldest of those.",
            known({shard: lag.seconds for shard, lag in lags.items()}),
        ),
    }
    for name, (help, values) in gauges.items():
        scrape.gauge(name, help, values, "application", "shard")

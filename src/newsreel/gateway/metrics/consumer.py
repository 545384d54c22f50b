"""The metrics of a consumer process."""

from pathlib import Path

from newsreel.consumer.coordination.host import Host
from newsreel.consumer.coordination.records import Role
from newsreel.gateway.doors import Doorman
from newsreel.gateway.http.server import HttpServer
from newsreel.gateway.metrics.common import AllocatorMetrics, process_metrics, store_metrics
from newsreel.gateway.metrics.scrape import PATH, Scrape, metrics_page
from newsreel.gateway.port.listener import Port

# Gazette's words for them.
_STATUSES = {
    Role.RECOVERING: "BACKFILL",
    Role.STANDBY: "STANDBY",
    Role.PRIMARY: "PRIMARY",
    Role.FAILED: "FAILED",
}
# Each with the field of a shard's counters that it reports.
_COUNTERS = {
    "gazette_shard_transactions_total": ("Transactions committed.", "transactions"),
    "gazette_shard_read_messages_total": ("Messages that they handled.", "messages"),
    "gazette_shard_read_bytes_total": ("Bytes that they read.", "read_bytes"),
    "newsreel_shard_bad_records_total": ("Bad records skipped.", "bad_records"),
    "newsreel_shard_dead_letters_total": ("Messages set aside after an error.", "dead_letters"),
    "newsreel_shard_consuming_seconds_total": ("Time in the application.", "consuming_seconds"),
    "newsreel_shard_committing_seconds_total": ("Time that commits took.", "committing_seconds"),
}


def add_metrics(server: HttpServer, host: Host, doorman: Doorman, port: Port, folder: Path) -> None:
    allocator = AllocatorMetrics(host.allocator, host.membership)

    async def gather(scrape: Scrape) -> None:
        process_metrics(scrape, folder, port)
        store_metrics(scrape)
        allocator.gather(scrape)
        _shard_metrics(scrape, host)

    server.add_route(PATH, metrics_page(doorman, gather))


def _shard_metrics(scrape: Scrape, host: Host) -> None:
    shards = {f"{host.name}/{id}": local for id, local in host.local_shards.items()}
    scrape.gauge(
        "gazette_shard_up",
        "1 for each shard here, with its status.",
        {
            (name, _STATUSES[Role.FAILED if one.failure else one.role]): 1
            for name, one in shards.items()
        },
        *("shard", "status"),
    )
    for metric, (help, field) in _COUNTERS.items():
        values = {name: getattr(one.counters, field) for name, one in shards.items()}
        scrape.counter(metric, help, values, "shard")
    scrape.gauge(
        "gazette_shard_read_head",
        "The next offset that a shard reads of each source.",
        {
            (name, journal): offset
            for name, one in shards.items()
            for journal, offset in dict(one.read_through).items()
        },
        *("shard", "journal"),
    )

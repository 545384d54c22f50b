"""The metrics of a broker."""

import time

from newsreel.broker.broker import Broker
from newsreel.broker.coordination.committer import Committer
from newsreel.broker.server.activity import spooled_bytes
from newsreel.cluster.keyspace.served import RemoteKeyspace
from newsreel.cluster.keyspace.sqlite import SqliteKeyspace
from newsreel.gateway.doors import Doors
from newsreel.gateway.http.server import HttpServer
from newsreel.gateway.metrics.common import AllocatorMetrics, process_metrics, store_metrics
from newsreel.gateway.metrics.lag import LagMetrics
from newsreel.gateway.metrics.scrape import PATH, Scrape, metrics_page
from newsreel.gateway.port.listener import Port
from newsreel.model.epoch import LOST
from newsreel.model.names import is_internal
from newsreel.wire.auth.credentials import Credentials


def add_metrics(
    server: HttpServer, broker: Broker, doors: Doors, credentials: Credentials, port: Port
) -> None:
    """`credentials` are the broker's own."""
    lag = LagMetrics(broker.context.mirror.keyspace, doors, credentials)
    server.add_route(PATH, metrics_page(doors, _BrokerMetrics(broker, lag, port).gather))


class _BrokerMetrics:
    def __init__(self, broker: Broker, lag: LagMetrics, port: Port) -> None:
        self._broker = broker
        self._context = context = broker.context
        self._allocator = AllocatorMetrics(context.allocator, context.membership)
        self._lag = lag
        self._port = port

    async def gather(self, scrape: Scrape) -> None:
        context = self._context
        local = isinstance(context.mirror.keyspace, SqliteKeyspace | RemoteKeyspace)
        keyspace = "sqlite" if local else "etcd"
        identity = {(context.id, context.zone, keyspace): 1}
        scrape.gauge("newsreel_broker_info", "Always 1.", identity, "id", "zone", "keyspace")
        scrape.gauge(
            "newsreel_keyspace_reachable", "1 while etcd answers.", context.keyspace_reachable
        )
        sick = {name: int(bool(context.sickness(name))) for name in context.members}
        scrape.gauge("newsreel_broker_sick", "1 while it is given no journals.", sick, "broker")
        staging = context.settings.staging
        scrape.gauge("newsreel_staged_bytes", "Large appends still arriving.", staging.bytes)
        process_metrics(scrape, staging.folder, self._port)
        store_metrics(scrape)
        self._allocator.gather(scrape)
        self._work_done(scrape)
        self._journals(scrape)
        self._transactions(scrape)
        # One broker speaks for the cluster, since lag costs a question to every source journal.
        if context.membership.oldest:
            await self._lag.gather(scrape)

    def _work_done(self, scrape: Scrape) -> None:
        done, disk = self._context.counters, self._context.commits.log.disk
        counters = {
            "gazette_spool_commits_total": (
                "Commits to spools, as primary or follower.",
                done.commits + done.followed_commits,
            ),
            "gazette_spool_commit_bytes_total": (
                "Bytes committed to spools, as primary or follower.",
                done.committed_bytes + done.followed_bytes,
            ),
            "newsreel_appended_bytes_total": ("Bytes committed as primary.", done.committed_bytes),
            "newsreel_read_bytes_total": ("Bytes sent to readers.", done.read_bytes),
            "newsreel_fragments_stored_total": ("Fragments uploaded.", done.fragments_stored),
            "newsreel_syncs_total": ("Syncs in the spool folder.", disk.syncs),
            "newsreel_takeovers_total": ("Epochs begun as primary.", done.epochs_led),
        }
        for name, (help, value) in counters.items():
            scrape.counter(name, help, value)
        scrape.counter("newsreel_calls_total", "Requests other than appends.", done.calls, "call")
        scrape.counter("newsreel_errors_total", "Errors sent to callers.", done.failures, "error")
        scrape.histogram(
            "newsreel_commit_duration_seconds",
            "From giving a batch its offsets until every replica holds it; a sample of batches.",
            done.commit_seconds,
        )

    def _transactions(self, scrape: Scrape) -> None:
        serving, now = self._broker.coordinators.serving(), time.time()
        times = [at for one in serving if isinstance(one, Committer) for at in one.decision_times]
        scrape.gauge(
            "newsreel_unfinished_transactions",
            "Committed transactions whose ACKs this broker has yet to append.",
            len(times),
        )
        scrape.gauge(
            "newsreel_transaction_wait_seconds",
            "How long the oldest of them has been waiting.",
            max(0, now - min(times, default=now)),
        )

    def _journals(self, scrape: Scrape) -> None:
        context, now = self._context, time.monotonic()
        journals = list(self._broker.journals.values())
        led = [(one, one.primary) for one in journals if one.primary is not None]
        spools = [spool for one in journals for spool in one.spools.values()]
        shown = [(one, primary) for one, primary in led if not is_internal(one.name)]
        scrape.gauge(
            "gazette_write_head",
            "The next offset of each open journal that this broker leads.",
            {one.name: primary.spool.replica.known for one, primary in shown},
            "journal",
        )
        others = (one for one in journals if one.primary is None and not is_internal(one.name))
        following = sum(one.record.id in one.spools for one in others)
        roles = {"primary": len(shown), "follower": following}
        scrape.gauge("newsreel_open_journals", "Journals with a spool here.", roles, "role")
        troubles = {
            "upload": sum(one.upload_error is not None for one in journals),
            "takeover": sum(one.reconciler.chore.error is not None for one in journals),
            "refusing": sum(primary.refusal is not None for _, primary in led),
            "coordinator": self._broker.coordinators.failing,
        }
        scrape.gauge("newsreel_failing_journals", "Journals in trouble here.", troubles, "reason")
        fills = (spooled_bytes(one) / primary.pacing.unstored_limit for one, primary in led)
        waits = (now - primary.timed_since for _, primary in led if primary.timed_end)
        records = (row.value for row in context.epochs.values() if row.value.gaps)
        gauges = {
            "newsreel_stalled_journals": (
                "Journals in use that this broker is to lead, and that take no appends.",
                self._broker.stalls.count,
            ),
            "newsreel_spool_bytes": ("Bytes in spools.", sum(spool.size for spool in spools)),
            "newsreel_unstored_ratio": (
                "The fullest journal's share of --max-unstored. At 1 its appends are refused.",
                max(fills, default=0),
            ),
            "newsreel_commit_wait_seconds": (
                "How long the oldest timed batch has been waiting for its replicas.",
                max(waits, default=0),
            ),
            "newsreel_damaged_spools": (
                "Spools that may lack bytes.",
                sum(not spool.intact for spool in spools),
            ),
            "newsreel_queued_bytes": ("Appends waiting for offsets.", context.queued_bytes),
            "newsreel_tailing_readers": (
                "Reads waiting at a journal's head.",
                sum(len(one.tails) for one in journals),
            ),
            "newsreel_lost_ranges": (
                "Ranges of the cluster's journals that were given up as lost.",
                sum(gap.reason == LOST for record in records for gap in record.gaps),
            ),
        }
        for name, (help, value) in gauges.items():
            scrape.gauge(name, help, value)

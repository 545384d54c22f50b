"""The metrics that brokers and consumers share: of the process, its stores and its allocator."""

import functools
import shutil
import time
from pathlib import Path

from newsreel.cluster.allocator import Allocator
from newsreel.cluster.membership import Membership
from newsreel.gateway.metrics.scrape import Scrape
from newsreel.gateway.port.listener import Port
from newsreel.model.names import is_internal
from newsreel.store.backends import metered


def process_metrics(scrape: Scrape, folder: Path, port: Port) -> None:
    """Call on the event loop. `folder` is where the process keeps its data."""
    scrape.gauge("newsreel_build_info", "Always 1.", {_version(): 1}, "version")
    scrape.counter(
        "newsreel_event_loop_cpu_seconds_total",
        "CPU time of the one thread that serves all connections.",
        time.thread_time(),
    )
    scrape.gauge("newsreel_connections", "Open connections.", port.connections)
    scrape.counter("newsreel_connections_refused_total", "Those over the limit.", port.refused)
    try:
        disk = shutil.disk_usage(folder)
    except OSError:
        return
    scrape.gauge("newsreel_disk_free_bytes", "Room on the data folder's disk.", disk.free)
    scrape.gauge("newsreel_disk_size_bytes", "Size of the data folder's disk.", disk.total)


@functools.cache
def _version() -> str:
    from importlib.metadata import version

    return version("newsreel")


def store_metrics(scrape: Scrape) -> None:
    usage = metered.usage()
    labels = ("store", "operation", "status")
    scrape.counter(
        "gazette_store_operation_total",
        "Operations on stores.",
        {key: sum(one.seconds.counts) for key, one in usage.items()},
        *labels,
    )
    scrape.histogram(
        "gazette_store_operation_duration_seconds",
        "How long they took. A get counts until its first bytes.",
        {key: one.seconds for key, one in usage.items()},
        *labels,
    )
    scrape.counter(
        "gazette_store_put_bytes_total",
        "Bytes written to stores, after compression.",
        {key[0]: one.bytes for key, one in usage.items() if key[1:] == ("put", "success")},
        "store",
    )


class AllocatorMetrics:
    """Every member reports the same gauges. Changes count at the member that allocates."""

    def __init__(self, allocator: Allocator, membership: Membership) -> None:
        self._allocator = allocator
        self._membership = membership
        self._routes = {item: row.value.members for item, row in allocator.assignments.items()}
        self._added = self._removed = 0
        allocator.assignments.on_change(self._on_change)

    def gather(self, scrape: Scrape) -> None:
        wants = {item: one for item, one in self._allocator.wants.items() if not is_internal(item)}
        members = self._membership.members
        live = set(members)
        held = [len(live.intersection(self._routes.get(item, ()))) for item in wants]
        gauges = {
            "gazette_allocator_members": ("Live members.", len(members)),
            "gazette_allocator_items": ("Journals or shards to place.", len(wants)),
            "gazette_allocator_desired_replication_slots": (
                "Replicas that they ask for.",
                sum(want.replicas for want in wants.values()),
            ),
            "newsreel_allocator_assigned_slots": ("Replicas on live members.", sum(held)),
            "newsreel_allocator_unassigned_items": ("Items on no live member.", held.count(0)),
            "newsreel_allocator_leader": ("1 where the allocator runs.", self._membership.oldest),
            "newsreel_member_joined": (
                "1 while this process is a member.",
                self._membership.joined,
            ),
            "newsreel_member_draining": ("1 while it stops.", self._membership.member.draining),
        }
        for name, (help, value) in gauges.items():
            scrape.gauge(name, help, value)
        scrape.counter("gazette_allocator_assignment_added_total", "Replicas placed.", self._added)
        scrape.counter(
            "gazette_allocator_assignment_removed_total", "Replicas taken away.", self._removed
        )

    def _on_change(self, item: str) -> None:
        before = set(self._routes.pop(item, ()))
        if row := self._allocator.assignments.get(item):
            self._routes[item] = row.value.members
        if self._membership.oldest:
            after = set(self._routes.get(item, ()))
            self._added += len(after - before)
            self._removed += len(before - after)

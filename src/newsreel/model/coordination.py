"""The internal journals that hold coordinators' logs, and which of them has a given name."""

import functools
import zlib

from newsreel.model.names import COORDINATORS_FOLDER
from newsreel.model.spec import FragmentSpec, JournalSpec

# Part of the stored format: with another number, names would lose their state.
LOGS_PER_KIND = 4
TRANSACTIONS = "transactions"
# Its logs have one replica. They serve journals that have one too, while only one broker is left.
LONE_TRANSACTIONS = "lone-transactions"


def logs_of(kind: str) -> list[str]:
    return [f"{COORDINATORS_FOLDER}{kind}-{number}" for number in range(LOGS_PER_KIND)]


def log_for(kind: str, name: str | bytes) -> str:
    """The journal whose primary coordinates this group, producer or key."""
    data = name.encode(errors="surrogatepass") if isinstance(name, str) else name
    return logs_of(kind)[zlib.crc32(data) % LOGS_PER_KIND]


@functools.lru_cache(64)
def log_spec(journal: str, stores: tuple[str, ...]) -> JournalSpec:
    """No keyspace holds it, so nothing that lists or changes journals can meet it."""
    return JournalSpec(
        journal,
        replication=1 if journal in logs_of(LONE_TRANSACTIONS) else None,
        fragment=FragmentSpec(stores=stores, flush_interval=60),
    )

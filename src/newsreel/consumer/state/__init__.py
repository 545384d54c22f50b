"""Where a shard keeps its state."""

from newsreel.consumer.recovery.errors import (
    BrokenStoreError,
    FencedError,
    RecoveryError,
    StateError,
)
from newsreel.consumer.state.base import ShardStore, Store, StoreContext
from newsreel.consumer.state.json_file import JSONFile
from newsreel.consumer.state.kinds import Postgres, RocksDB, SQLite

__all__ = [
    "BrokenStoreError",
    "FencedError",
    "JSONFile",
    "Postgres",
    "RecoveryError",
    "RocksDB",
    "SQLite",
    "ShardStore",
    "StateError",
    "Store",
    "StoreContext",
]

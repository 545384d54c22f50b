"""Stateful, exactly-once applications over journals. Subclass `Application` to write one."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from newsreel.consumer.application import Application
    from newsreel.consumer.event_time import EventTime
    from newsreel.consumer.queries import QueryError, query
    from newsreel.consumer.shard import Shard
    from newsreel.consumer.spec import ShardSpec, Source
    from newsreel.consumer.state import (
        BrokenStoreError,
        FencedError,
        JSONFile,
        Postgres,
        RecoveryError,
        RocksDB,
        ShardStore,
        SQLite,
        StateError,
        Store,
        StoreContext,
    )

__all__ = [
    "Application",
    "BrokenStoreError",
    "EventTime",
    "FencedError",
    "JSONFile",
    "Postgres",
    "QueryError",
    "RecoveryError",
    "RocksDB",
    "SQLite",
    "Shard",
    "ShardSpec",
    "ShardStore",
    "Source",
    "StateError",
    "Store",
    "StoreContext",
    "query",
]

# Brokers and commands list shards, and should not load what only running them needs.
_MODULES = {
    "Application": "application",
    "EventTime": "event_time",
    "QueryError": "queries",
    "Shard": "shard",
    "ShardSpec": "spec",
    "Source": "spec",
    "query": "queries",
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'state')}"), name)


def __dir__() -> list[str]:
    return __all__

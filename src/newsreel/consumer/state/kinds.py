"""The state stores that need a library. Each imports it only when a shard uses it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from newsreel import extras
from newsreel.consumer.state.base import ShardStore, Store, StoreContext
from newsreel.consumer.state.values import Values
from newsreel.model.errors import InvalidInputError

if TYPE_CHECKING:
    from rocksdict import Options


@dataclasses.dataclass(frozen=True)
class SQLite(Store):
    """`shard.db` is an `apsw.Connection` to a database of the shard's own."""

    def __post_init__(self) -> None:
        extras.SQLITE.require()

    def attach(self, context: StoreContext) -> ShardStore:
        """One shard's state."""
        from newsreel.consumer.state.sqlite import SQLiteShard

        return SQLiteShard(context)


@dataclasses.dataclass(frozen=True)
class RocksDB(Store):
    """`shard.db` is a `rocksdict.Rdict` of the shard's own.

    `options` returns its `rocksdict.Options`. `column_families` are made if they are missing;
    each has a function for its options, or None for the same ones. `types` are the classes of your
    own that values may hold.
    """

    options: "Callable[[], Options] | None" = None
    column_families: "Mapping[str, Callable[[], Options] | None]" = dataclasses.field(
        default_factory=dict
    )
    types: Collection[type] = ()

    def __post_init__(self) -> None:
        extras.ROCKSDB.require()
        if not isinstance(self.column_families, Mapping):
            raise InvalidInputError('give column_families as a mapping, such as {"users": None}.')
        if not all(
            one is None or callable(one) for one in (self.options, *self.column_families.values())
        ):
            raise InvalidInputError(
                "give RocksDB's options as a function that makes them, since each shard needs its "
                "own: RocksDB(options=lambda: rocksdict.Options(raw_mode=True))."
            )
        if (
            isinstance(self.types, type)
            or not isinstance(self.types, Collection)
            or not all(isinstance(one, type) for one in self.types)
        ):
            raise InvalidInputError("give types as a list of classes: RocksDB(types=[Session]).")

    def dumps(self, value: Any) -> bytes:
        """A value as shards store it, for the `set_dumps` of rocksdict's other writers."""
        return self._values.dumps(value)

    def loads(self, data: bytes) -> Any:
        """A stored value, for the `set_loads` of a copy of a shard's database. It runs no code."""
        return self._values.loads(data)

    def attach(self, context: StoreContext) -> ShardStore:
        """One shard's state."""
        from newsreel.consumer.state.rocksdb import RocksShard

        return RocksShard(context, self.options, self.column_families, self._values)

    @functools.cached_property
    def _values(self) -> Values:
        return Values(self.types)


@dataclasses.dataclass(frozen=True)
class Postgres(Store):
    """`shard.db` is a `psycopg.Connection` to the database at `dsn`, which all shards share.

    What `dsn` leaves out comes from libpq's variables, such as PGHOST and PGPASSWORD.
    """

    dsn: str = dataclasses.field(default="", repr=False)

    def __post_init__(self) -> None:
        extras.POSTGRES.require()
        if not isinstance(self.dsn, str):
            raise InvalidInputError(
                f"give Postgres a DSN as text, not a {type(self.dsn).__name__}: "
                'Postgres("postgresql://user@host/database").'
            )

    def attach(self, context: StoreContext) -> ShardStore:
        """One shard's state."""
        from newsreel.consumer.state.postgres import PostgresShard

        return PostgresShard(context, self.dsn)

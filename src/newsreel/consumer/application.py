"""The class that a developer subclasses."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from newsreel.consumer.event_time import EventTime
    from newsreel.consumer.shard import Shard
    from newsreel.consumer.state import Store
    from newsreel.messages.subscribe.blocks import Message


class Application:
    """What to do with messages. Run it with `newsreel consume MODULE:CLASS`.

        class Totals(newsreel.consumer.Application):
            sources = "table=rides"
            store = newsreel.consumer.JSONFile()

            def consume(self, shard, messages):
                for message in messages:
                    station = message.value["station"]
                    shard.db[station] = shard.db.get(station, 0) + 1

    Each shard has an instance and a thread of its own, and calls one method at a time. When one
    raises, the transaction is undone and the instance is replaced.
    """

    name: ClassVar[str] = ""
    """What its shards and state are kept under; by default the class's name."""
    sources: ClassVar[str] = ""
    """A selector. Each journal that it matches gets a shard, unless a shard spec reads it."""
    start: ClassVar[Any] = "beginning"
    """Where shards with no state begin, as in `subscribe`. It is fixed when it first runs."""
    store: ClassVar["Store"]
    """Where state is kept: SQLite(), RocksDB(), JSONFile(), Postgres(dsn) or yours."""
    outputs: ClassVar[Mapping[str, int]] = {}
    """Tables to make if they are missing, each with its number of partitions."""
    mapping: ClassVar[str] = "modulo"
    """How a key chooses its journal, both in `publish` and in queries."""

    message_type: ClassVar[Any] = None
    """A dataclass, msgspec struct or Protobuf class to decode values into."""
    columns: ClassVar[Sequence[str] | None] = None
    """The columns that `consume_arrow` needs; by default all."""
    batch_size: ClassVar[int | None] = None
    """The most messages in a batch: by default 1,024, or 65,536 as Arrow."""

    event_time: ClassVar["EventTime | None"] = None
    """How messages tell the time, for `shard.watermark` and `shard.set_event_timer`."""

    bad_records: ClassVar[str | None] = None
    """With "skip", a record that does not parse or fit is logged and counted, and stops nothing."""
    dead_letters: ClassVar[str] = ""
    """A selector. Bad records are skipped and kept there, as are messages that raise."""
    dead_letter_errors: ClassVar[tuple[type[Exception], ...]] = (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    )
    """The exceptions that blame the message. Others, such as OSError, are retried for ever."""

    hot_standbys: ClassVar[int] = 0
    """How many other processes keep a copy of each shard. A spec may override these three."""
    max_txn_duration: ClassVar[float | str] = 1.0
    """The longest that a transaction takes input, in seconds or as a duration such as "500ms"."""
    min_txn_duration: ClassVar[float | str] = 0.0
    """The shortest that a transaction lasts, unless a query is waiting."""

    def open(self, shard: "Shard") -> None:
        """Prepare `shard.db`. It runs at every start of the shard, so it must bear repeating."""

    def consume(self, shard: "Shard", messages: list["Message"]) -> None:
        """Handle the next messages of one journal, inside the shard's transaction."""
        raise NotImplementedError

    def consume_arrow(self, shard: "Shard", batch: Any) -> None:
        """Define this instead of `consume`, to get messages as an Arrow record batch."""
        raise NotImplementedError

    def on_timer(self, shard: "Shard", name: str) -> None:
        """A timer is due. This runs inside a transaction."""

    def on_reset(self, shard: "Shard") -> None:
        """Delete this shard's state from PostgreSQL or a store of your own, for a rewind.

        It runs before `open`, and commits with the rewind. Embedded stores are emptied without it.
        """

    def end_transaction(self, shard: "Shard") -> None:
        """The transaction is about to commit. Write or publish what was gathered in memory."""

    def close(self, shard: "Shard") -> None:
        """Free what `open` took. Nothing done here is committed."""

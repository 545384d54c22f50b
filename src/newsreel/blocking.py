"""The blocking client: journals and messages, for ordinary Python code."""

import atexit
import contextlib
import datetime
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from newsreel.client import groups
from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.folder import attach
from newsreel.client.journals import DEFAULT_TIMEOUT_SECONDS
from newsreel.client.watcher import REFRESH_SECONDS
from newsreel.formats.bad_records import BadRecords
from newsreel.formats.errors import OnBad
from newsreel.messages.groups.options import group_options
from newsreel.messages.options import BUFFER_BYTES, PublishOptions, SubscribeOptions
from newsreel.model.groups import LEASE_SECONDS, MAX_IDLE_SECONDS
from newsreel.model.spec import Change, JournalSpec
from newsreel.model.values import Applied
from newsreel.tables.description import Table
from newsreel.tables.specs import apply_specs
from newsreel.wire.auth.credentials import Credentials

if TYPE_CHECKING:
    from newsreel.messages.blocking import Publisher, Subscription
    from newsreel.messages.groups.operations import Group

__all__ = ["Client", "connect"]


def connect(
    url: str | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    zone: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    token: str | Callable[[], str] | None = None,
    credentials: Credentials | None = None,
) -> "Client":
    """A client of the brokers at `url`, or of the data folder `data`.

        with newsreel.connect() as client:
            client.apply(newsreel.JournalSpec("notes/today"))
            client.append("notes/today", b"hello")

    With neither, it does as the commands do: NEWSREEL_BROKER, then NEWSREEL_DATA, then ./.newsreel.
    A store's URL, such as s3://lake/news/, reads what is stored there with no broker at all.
    A folder that no broker serves gets an embedded one. Reads prefer replicas in `zone`.
    An operation is retried until it has made no progress for `timeout` seconds.
    Secured brokers need a `token`, or a function that gives new ones, and perhaps the TLS files
    of `credentials`. By default both come from NEWSREEL_TOKEN and the like.
    """
    credentials = (credentials or Credentials.from_environment()).with_token(token)
    return Client(attach(url, data), zone=zone, timeout=timeout, credentials=credentials)


class Client(BlockingJournalClient):
    """Made by `connect`. Threads may share it."""

    def __init__(self, attachment: contextlib.AbstractContextManager[str], **options: Any) -> None:
        with contextlib.ExitStack() as stack:
            super().__init__(stack.enter_context(attachment), **options)
            self._attachment = stack.pop_all()
        self._owner = os.getpid()
        # A script that never closes its client still ends with its appends made and stored.
        atexit.register(self.close)

    def close(self) -> None:
        """Wait for appends under way. The last user of an embedded broker waits for its files."""
        self._thread.check_may_wait()
        atexit.unregister(self.close)
        if os.getpid() == self._owner:
            with self._attachment:
                super().close()

    def apply(self, *specs: JournalSpec | Change, dry_run: bool = False) -> list[Applied]:
        """Create or update journals. All are checked before any is changed."""
        return inner(self).call(apply_specs, specs, dry_run)

    def create_table(
        self,
        name: str,
        *,
        schema: Mapping[str, str] | None = None,
        key: str | None = None,
        partitions: int | None = None,
        framing: str | None = None,
        retention: float | str | datetime.timedelta | None = None,
    ) -> Table:
        """Make an empty table. One that exists is left as it is, and must have what is asked for.

            client.create_table("rides", schema={"id": "bigint"}, key="id", partitions=4)

        schema: columns and their types. With none, any JSON object fits.
        key: rows with one value in this column go to one partition.
        partitions: how many journals it has; 1 by default.
        framing: how it stores rows: "jsonl" (the default), "csv", "protobuf" or "avro".
        retention: how long its rows are kept, in seconds or as "30d"; for ever by default.
        """
        from newsreel.tables import operations

        wanted = operations.Definition(
            name,
            schema=schema,
            key=key,
            partitions=partitions,
            framing=framing,
            retention=retention,
        )
        table, _ = inner(self).call(operations.create_table, wanted)
        return table

    def alter_table(
        self,
        name: str,
        *,
        add: Mapping[str, str] | None = None,
        widen: Mapping[str, str] | None = None,
        rename: Mapping[str, str] | None = None,
        drop: str | Iterable[str] | None = None,
        partitions: int | None = None,
    ) -> Table:
        """Change a table. All is checked before anything changes, and no row is rewritten.

            client.alter_table("rides", add={"city": "string"}, rename={"id": "ride"})

        add: new columns and their types. The other arguments name columns as they are now.
        widen: columns and wider types. It is refused if a stored value would change.
        rename: columns and their new names.
        drop: columns that readers are no longer to see.
        partitions: how many it is to have. A table can gain partitions, but not lose them.
        """
        from newsreel.tables import operations

        return inner(self).call(
            operations.alter_table,
            name,
            add=add,
            widen=widen,
            rename=rename,
            drop=drop,
            partitions=partitions,
        )

    def delete_table(self, name: str) -> None:
        """Delete a table and its rows for good. If it is cut short, call it again."""
        from newsreel.tables import operations

        inner(self).call(operations.delete_table, name)

    def table(self, name: str) -> Table:
        """The table of this name, or TableNotFoundError."""
        from newsreel.tables import operations

        return inner(self).call(operations.table, name)

    def tables(self) -> list[Table]:
        """All tables, in order of name. One that cannot be used says why in its `problem`."""
        from newsreel.tables import operations

        return inner(self).call(operations.tables)

    def publisher(
        self,
        selector: str,
        *,
        mapping: str = "modulo",
        buffer_bytes: int = BUFFER_BYTES,
        refresh_seconds: float = REFRESH_SECONDS,
    ) -> "Publisher":
        """Publish messages to the journals that match. Leaving `with` makes them durable.

        mapping: "modulo", "rendezvous" or "random", for how a key chooses its journal.
        buffer_bytes: publishing waits while more than this is unacknowledged.
        refresh_seconds: how often to look for changes in the set of journals.
        """
        from newsreel.messages.blocking import Publisher

        options = PublishOptions(
            mapping=mapping, buffer_bytes=buffer_bytes, refresh_seconds=refresh_seconds
        )
        return Publisher(self, selector, options)

    def subscribe(
        self,
        selector: str,
        *,
        follow: bool = True,
        start: Any = "beginning",
        type: Any = None,
        exact: bool = False,
        bad_records: BadRecords | None = None,
        on_bad: OnBad = None,
        skip_gaps: bool = False,
        buffer_bytes: int = BUFFER_BYTES,
        refresh_seconds: float = REFRESH_SECONDS,
        group: str | None = None,
        auto_commit: bool = True,
        lease_seconds: float = LEASE_SECONDS,
        max_idle_seconds: float = MAX_IDLE_SECONDS,
    ) -> "Subscription":
        """The committed messages of the journals that match, each journal's in commit order.

            for message in client.subscribe("table=rides", follow=False):
                print(message.journal, message.offset, message.value)

        follow: wait for more at the head, and read journals that match later.
        start: "beginning", "head", a datetime, text such as "36h" or "2024-01-31" (in UTC),
            Last(100), Numbers({journal: 7}), a mapping from journals to offsets, or a Position.
        type: a dataclass, msgspec struct or Protobuf class to decode values into.
        exact: read JSON numbers with a fraction as Decimals instead of floats.
        bad_records: "skip" logs and counts them. By default the first raises BadRecordError.
        on_bad: skip them, and call this with each one's BadRecordError in place of logging it.
        skip_gaps: log and pass over bytes that were pruned or lost, instead of raising GapError.
        buffer_bytes: how much of a journal's open transactions to hold; the rest is read again.
        refresh_seconds: how often to look for new journals.
        group: share the journals with all who give this name, and resume where they left off.
            `start` is then for the journals in which the group has no progress.
        auto_commit: a message is done when the next is asked for, or on a clean close.
            With False, only `commit()` makes it so.
        lease_seconds: how long a member that is not heard from keeps its partitions.
        max_idle_seconds: how long one that asks for no message keeps those that others could take.
        """
        from newsreel.messages.blocking import Subscription

        options = SubscribeOptions(
            follow=follow,
            start=start,
            type=type,
            exact=exact,
            bad_records=bad_records,
            on_bad=on_bad,
            skip_gaps=skip_gaps,
            buffer_bytes=buffer_bytes,
            refresh_seconds=refresh_seconds,
        )
        if member := group_options(group, auto_commit, lease_seconds, max_idle_seconds):
            from newsreel.messages.groups.blocking import GroupSubscription

            return GroupSubscription(self, selector, options, member)
        return Subscription(self, selector, options)

    def groups(self) -> list["Group"]:
        """All groups, in order of name, with their members, partitions and lag."""
        from newsreel.messages.groups import operations

        return inner(self).call(operations.list_groups)

    def group(self, name: str) -> "Group":
        """The group of this name, or GroupNotFoundError."""
        from newsreel.messages.groups import operations

        return inner(self).call(operations.describe_group, name)

    def rewind_group(self, name: str, *, to: Any) -> dict[str, int]:
        """Move a group back or forward, even while it runs. Returns each journal's next number.

        `to` is a start as `subscribe` takes it. One that names journals moves only those.
        """
        from newsreel.messages.groups import operations

        return inner(self).call(operations.rewind_group, name, to)

    def delete_group(self, name: str) -> None:
        """Forget a group's progress. While it has live members, it raises ConflictError."""
        inner(self).call(groups.delete, name)

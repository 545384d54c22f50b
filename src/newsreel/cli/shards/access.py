"""What the `shards` commands share: reaching the keys, and choosing shards."""

import contextlib
import dataclasses
from collections.abc import Coroutine, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from newsreel.cli.common.options import UsageError, checked_by
from newsreel.cli.common.output import open_client
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.selector import parse_selector

if TYPE_CHECKING:
    from newsreel.client.journals import JournalClient
    from newsreel.client.loop_thread import LoopThread
    from newsreel.cluster.keyspace.base import Keyspace
    from newsreel.consumer.coordination.catalog import ShardStatus
    from newsreel.consumer.recovery import RecoveryLog

T = TypeVar("T")

IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="ID", help="Shards, by id.")]
AppOption = Annotated[
    str | None, typer.Option("--app", metavar="NAME", help="The application, if there are several.")
]
ShardSelector = Annotated[
    str | None,
    typer.Option(
        "--selector",
        "-l",
        metavar="SELECTOR",
        callback=checked_by(parse_selector),
        help="Choose shards by label or id.",
    ),
]


@dataclasses.dataclass(frozen=True)
class ShardAccess:
    client: "JournalClient"
    keys: "Keyspace"
    thread: "LoopThread"

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.thread.run(work)

    def choose(
        self,
        ids: Sequence[str] | None,
        app: str | None,
        selector: str | None,
        *,
        allow_none: bool = False,
    ) -> list["ShardStatus"]:
        from newsreel.consumer.coordination import catalog

        if ids and selector is not None:
            raise UsageError("both ids and a selector are given. Choose one.")
        found = self.run(catalog.list_shards(self.keys, app, parse_selector(selector or "")))
        if app is not None and (not found or not app):
            known = self.run(catalog.list_applications(self.keys))
            if app not in known:
                hint = suggestion(app, known) or " See `newsreel shards list`."
                raise catalog.ShardNotFoundError(f"there is no application {app!r}.{hint}")
        for id in ids or ():
            count = sum(shard.id == id for shard in found)
            if not count:
                raise catalog.no_shard(id, (shard.id for shard in found))
            if count > 1:
                raise InvalidInputError(
                    f"{count} applications have a shard {id!r}. Add --app NAME."
                )
        if not found and not allow_none:
            what = f"no shard matches {selector!r}" if selector else "there are no shards"
            raise catalog.ShardNotFoundError(f"{what}. See `newsreel shards list`.")
        return [shard for shard in found if not ids or shard.id in ids]

    def log(self, shard: "ShardStatus") -> "RecoveryLog":
        from newsreel.consumer.coordination.keys import application_keys
        from newsreel.consumer.recovery import RecoveryLog
        from newsreel.consumer.spec import log_name

        keys = application_keys(self.keys, shard.application)
        return RecoveryLog(self.client, keys, log_name(shard.spec, shard.application))


@contextlib.contextmanager
def open_shards(
    broker: str | None, data: Path | None, etcd: EtcdConfig | None, *, create: bool = False
) -> Iterator[ShardAccess]:
    from newsreel.client.blocking import inner
    from newsreel.consumer.coordination.keys import open_keys

    with open_client(broker, data, create=create) as client:
        stack = contextlib.AsyncExitStack()
        aio, thread = inner(client)
        keys = thread.run(stack.enter_async_context(open_keys(aio, etcd)))
        try:
            yield ShardAccess(aio, keys, thread)
        finally:
            thread.run(stack.aclose())

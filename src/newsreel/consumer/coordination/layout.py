"""Which consumers can follow a table that deals its keys anew. Brokers refuse it for the others."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from newsreel.cluster.keyspace.base import Keyspace
from newsreel.consumer.coordination.catalog import application_record, list_shards
from newsreel.consumer.spec import ShardSpec
from newsreel.model.errors import InvalidSpecError
from newsreel.model.table import TableRecord


def whole_readers(record: TableRecord, specs: Iterable[ShardSpec]) -> list[str]:
    """One application's readers of a table, if each reads all of it, or did until a cut."""
    partitions = frozenset(record.partitions)
    read = {spec.id: own for spec in specs if (own := partitions.intersection(spec.journals))}
    if len(distinct := set(read.values())) != 1:
        return []
    [own] = distinct
    had_all = any(len(own) >= cut.partitions and own.issuperset(cut.offsets) for cut in record.cuts)
    return list(read) if own == partitions or had_all else []


async def check_consumers_follow(
    keys: Keyspace,
    heads: Callable[[Sequence[str]], Awaitable[Mapping[str, int]]],
    old: TableRecord,
    new: TableRecord,
) -> None:
    """`keys` are those of all applications, whether or not they are running."""
    partitions, by_key = set(old.partitions), []
    for name, shards in itertools.groupby(await list_shards(keys), lambda one: one.application):
        specs = [one.spec for one in shards if not partitions.isdisjoint(one.spec.journals)]
        if not specs or whole_readers(old, specs):
            continue
        # One that has never run has no state.
        application = await application_record(keys, name)
        if application and (old.has_keys or new.has_keys or application.routes_by_key):
            by_key.append(name)
    if not by_key or not any((await heads(old.partitions)).values()):
        return
    what = "gain partitions" if old.partitions != new.partitions else "change its key"
    need = "" if new.key else ", give all the table's journals the label key-column"
    raise InvalidSpecError(
        f"table {old.name!r} cannot {what}: keys would move between the shards of "
        f"{', '.join(map(repr, by_key[:20]))}, and a consumer's state cannot follow them. To go "
        f"on, stop the consumer, run `newsreel shards forget --app {by_key[0]}`{need}, repeat "
        "this change, and start the consumer again. It then makes its state anew from the rows "
        "that the table has kept, and publishes its output again.",
        field="labels",
    )

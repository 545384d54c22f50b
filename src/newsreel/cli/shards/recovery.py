"""`newsreel shards retry`, `forget`, `prune` and `restore`: failed shards, and their state."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.etcd_options import etcd_options
from newsreel.cli.common.options import UsageError, as_path
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    DryRunOption,
    YesOption,
    confirm,
    note,
    print_table,
)
from newsreel.cli.shards.access import (
    AppOption,
    IdsArgument,
    ShardAccess,
    ShardSelector,
    open_shards,
)
from newsreel.cluster.keyspace.etcd.config import EtcdConfig
from newsreel.model.units import format_size

if TYPE_CHECKING:
    from newsreel.consumer.coordination.catalog import ShardStatus


@etcd_options
def retry(
    etcd_config: EtcdConfig | None,
    ids: IdsArgument = None,
    app: AppOption = None,
    selector: ShardSelector = None,
    accept_loss: Annotated[
        bool,
        typer.Option(
            "--accept-loss", help="Go on without the lost end of a recovery log. Output may repeat."
        ),
    ] = False,
    rebuild: Annotated[
        bool,
        typer.Option(
            "--rebuild", help="Forget the state, and consume and publish everything again."
        ),
    ] = False,
    yes: YesOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Have failed shards try again now.

    Otherwise they do so after a back-off. With --accept-loss or --rebuild it asks first, unless the
    shards are named.
    """
    from newsreel.consumer.coordination.catalog import retry_shards
    from newsreel.consumer.coordination.rewinds import cancel_rewind
    from newsreel.consumer.recovery import start_over, write_off

    if accept_loss and rebuild:
        raise UsageError("both --accept-loss and --rebuild are given. Choose one.")
    drastic = accept_loss or rebuild
    if drastic and not (ids or app or (selector or "").strip()):
        raise UsageError("name the shards, or choose some with --app or -l SELECTOR.")
    with open_shards(broker, data, etcd_config) as access:
        chosen = access.choose(ids, app, selector)
        if drastic and not (yes or ids):
            verb = "forget the state of" if rebuild else "accept the loss for"
            confirm(verb, "shards", (f"{shard.application} {shard.id}" for shard in chosen))
        rows = []
        for shard in chosen:
            outcome = "retrying" if shard.state == "failed" else f"{shard.state}, not failed"
            if shard.state == "failed" and not shard.replicas:
                outcome = "waits for a process"
            if rebuild:
                access.run(cancel_rewind(access.keys, shard, force=True))
                access.run(start_over(access.log(shard)))
                outcome = _rebuilding(access, shard)
            elif accept_loss:
                outcome = "gave up offsets {} to {}".format(
                    *access.run(write_off(access.log(shard)))
                )
            if drastic:
                # At once, since a later shard's refusal must not leave this one on its old state.
                access.run(retry_shards(access.keys, [shard], restart=True))
            rows.append((shard.application, shard.id, outcome))
        if not drastic:
            access.run(retry_shards(access.keys, [one for one in chosen if one.state == "failed"]))
    print_table(("APP", "ID", "OUTCOME"), rows)


def _rebuilding(access: ShardAccess, shard: "ShardStatus") -> str:
    from newsreel.consumer.coordination.catalog import application_record
    from newsreel.consumer.coordination.records import EMBEDDED_STORES

    record = access.run(application_record(access.keys, shard.application))
    if record is None or record.store in EMBEDDED_STORES:
        return "rebuilding"
    if record.store == "Postgres":
        return "rebuilding only if its row in newsreel_checkpoints was deleted"
    return "rebuilding, unless its store still holds a checkpoint"


@etcd_options
def forget(
    etcd_config: EtcdConfig | None,
    app: Annotated[str, typer.Option("--app", metavar="NAME", help="The application.")],
    yes: YesOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Remove a stopped application, with its shards and state.

    If it is started again, it consumes and publishes everything again. It asks first.
    """
    from newsreel.consumer.coordination.catalog import forget_application

    with open_shards(broker, data, etcd_config) as access:
        chosen = access.choose(None, app, None, allow_none=True)
        if chosen and not yes:
            confirm("forget", "shards", (f"{app} {shard.id}" for shard in chosen))
        access.run(forget_application(access.keys, access.client, app))
    print_table(("APP", "ID", "OUTCOME"), [(app, shard.id, "forgotten") for shard in chosen])
    note("State in a database of your own, as with Postgres, is left as it is.")


@etcd_options
def prune(
    etcd_config: EtcdConfig | None,
    ids: IdsArgument = None,
    app: AppOption = None,
    selector: ShardSelector = None,
    dry_run: DryRunOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Delete the files of recovery logs that nothing needs.

    Running shards do so themselves. No state is lost, so it does not ask.
    """
    from newsreel.consumer import recovery

    rows = []
    with open_shards(broker, data, etcd_config) as access:
        for shard in access.choose(ids, app, selector):
            gone = access.run(recovery.prune(access.log(shard), dry_run=dry_run))
            size = format_size(sum(fragment.end - fragment.begin for fragment in gone))
            rows.append((shard.application, shard.id, len(gone), size))
    print_table(("APP", "ID", "FILES", "SIZE"), rows, right=(3,))
    if dry_run:
        note("This was a dry run: nothing was deleted.")


@etcd_options
def restore(
    etcd_config: EtcdConfig | None,
    id: Annotated[str, typer.Argument(metavar="ID", help="The shard.")],
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", parser=as_path, help="A new or empty folder.")
    ],
    app: AppOption = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Copy a shard's last committed database to a folder.

    The shard is not disturbed.
    """
    from newsreel.consumer import recovery
    from newsreel.consumer.runtime.progress import Checkpoint

    with open_shards(broker, data, etcd_config) as access:
        [shard] = access.choose([id], app, None)
        restored = access.run(recovery.restore(access.log(shard), folder))
    checkpoint = Checkpoint.decode(restored.checkpoint, id)
    note(f"Restored the {restored.kind} state of {id} in {folder}. It has read through:")
    print_table(("JOURNAL", "OFFSET"), checkpoint.read_through.items())

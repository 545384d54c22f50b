"""`newsreel brokers`: the members of a cluster."""

from pathlib import Path
from typing import Annotated

import typer

from newsreel.cli.common.options import as_path
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    Output,
    OutputOption,
    YesOption,
    ask,
    note,
    open_client,
    print_json,
    print_table,
)
from newsreel.model.errors import ConflictError

brokers = typer.Typer(help="List brokers, shrink a cluster, or accept a backup.")


@brokers.command("list")
def list_brokers(
    output: OutputOption = Output.TABLE, broker: BrokerOption = None, data: DataOption = None
) -> None:
    """List live brokers, and how many journals each holds."""
    with open_client(broker, data, create=False) as client:
        members = client.brokers()
    if output is Output.JSON:
        for member in members:
            print_json(member)
        return
    print_table(
        ("ID", "ZONE", "HOST", "URL", "PRIMARIES", "REPLICAS", "STATE"),
        (
            (
                *(member.id, member.zone, member.host, member.url),
                *(member.primaries, member.replicas),
                "draining" if member.draining else "sick" if member.sick else "serving",
            )
            for member in members
        ),
    )
    for member in members:
        if member.sick:
            note(f"warning: {member.sick}")


@brokers.command("shrink")
def shrink(yes: YesOption = False, broker: BrokerOption = None, data: DataOption = None) -> None:
    """Declare that the brokers that have left are gone for good.

    A cluster that has had several brokers takes no appends while only one is left. After this,
    it takes them on that broker's disk alone, until another joins.
    """
    with open_client(broker, data, create=False) as client:
        if not yes:
            ask(
                "Accept appends on a single disk, if only one broker is left?",
                "with one broker left, appends would have a single copy. Add --yes to accept that.",
            )
        count = client.shrink_cluster()
        left = ", ".join(member.id for member in client.brokers())
    if count > 1:
        raise ConflictError(
            f"the cluster still has several brokers ({left}), so appends still need two. Stop "
            "those that are to go, wait until `newsreel brokers list` lacks them, and try again."
        )
    print(f"The cluster is now {left} alone. Until another joins, appends have one copy.")


@brokers.command("accept-backup")
def accept_backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The data folder.", parser=as_path)],
    yes: YesOption = False,
) -> None:
    """Go on from an old copy of a data folder.

    No offset is used twice, and what the copy and the store both lack becomes a gap. It asks first.
    """
    import asyncio

    from newsreel.client.folder import data_folder
    from newsreel.server.folder import backup

    data = data_folder(folder)
    if not yes:
        ask(
            f"Give up what was appended since {data} was copied, unless it is stored elsewhere?",
            "that gives up what was appended since the copy was made. Add --yes to go ahead.",
        )
    identity = asyncio.run(backup.accept_backup(data))
    if identity.uses_etcd:
        note(
            f"The folder is now that of {identity.broker!r}. Start it with that --id or none. Then "
            "run `newsreel journals reset-head` for each journal that no other broker testifies to."
        )
    else:
        note("Now run `newsreel journals restore` on this folder, and apply any shard specs again.")

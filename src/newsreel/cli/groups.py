"""`newsreel groups`."""

from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.options import checked_by
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    Output,
    OutputOption,
    note,
    open_client,
    print_json,
    print_table,
)
from newsreel.model.groups import check_group_name
from newsreel.model.units import format_duration, parse_time

if TYPE_CHECKING:
    from newsreel.messages.groups.operations import Group, GroupPartition

groups = typer.Typer(help="List, rewind and delete groups of subscribers.")

GroupArgument = Annotated[
    str, typer.Argument(metavar="GROUP", callback=checked_by(check_group_name), help="Its name.")
]


@groups.command("list")
def list_groups(
    group: Annotated[
        str | None,
        typer.Argument(
            metavar="GROUP",
            callback=checked_by(check_group_name),
            help="Show each partition of this one.",
        ),
    ] = None,
    output: OutputOption = Output.TABLE,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """List groups with their members, partitions and lag."""
    with open_client(broker, data, create=False) as client:
        found = client.groups() if group is None else [client.group(group)]
    if output is Output.JSON:
        for one in found:
            print_json(one)
        return
    if group is None:
        rows = [(one.name, len(one.members), len(one.partitions), *_lag(one)) for one in found]
        print_table(("GROUP", "MEMBERS", "PARTITIONS", "LAG", "BEHIND"), rows, right=(3, 4))
    else:
        places = [
            (one.journal, one.member or "-", "?" if one.number is None else one.number, *_lag(one))
            for one in found[0].partitions
        ]
        print_table(("PARTITION", "MEMBER", "NEXT", "LAG", "BEHIND"), places, right=(2, 3, 4))
        if spare := sorted(set(found[0].members) - {one.member for one in found[0].partitions}):
            note(f"Members with no partition: {', '.join(spare)}.")
    for one in found:
        for partition in one.partitions:
            if partition.problem:
                note(f"Group {one.name!r} in {partition.journal!r}: {partition.problem}")


def _check_place(text: str) -> None:
    if text not in ("beginning", "head"):
        parse_time(text)


@groups.command()
def rewind(
    group: GroupArgument,
    to: Annotated[
        str,
        typer.Option(
            "--to",
            metavar="TIME",
            callback=checked_by(_check_place),
            help="beginning, head, a time such as 2024-01-31T14:00:00Z, or an age such as 36h.",
        ),
    ],
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Move a group back or forward. Live members go on from there."""
    with open_client(broker, data, create=False) as client:
        numbers = client.rewind_group(group, to=to)
    print_table(("PARTITION", "NEXT"), numbers.items())


@groups.command()
def delete(group: GroupArgument, broker: BrokerOption = None, data: DataOption = None) -> None:
    """Forget the progress of a group that has no live members."""
    with open_client(broker, data, create=False) as client:
        client.delete_group(group)
    note(f"Deleted the group {group!r}.")


def _lag(one: "Group | GroupPartition") -> tuple[str, str]:
    if one.lag_records is None or one.lag_seconds is None:
        return "?", "?"
    return f"{one.lag_records:,}", format_duration(round(one.lag_seconds))

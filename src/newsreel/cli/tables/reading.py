"""`newsreel tables read`."""

from typing import Annotated

import typer

from newsreel.cli.common.options import UsageError, checked_by, option_group
from newsreel.cli.common.output import BrokerOption, DataOption, open_client
from newsreel.cli.common.record_options import RecordOptions, read_record_options
from newsreel.model.groups import check_group_name


@option_group(read_record_options, into="options")
def read(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="The table to print.")],
    options: RecordOptions,
    group: Annotated[
        str | None,
        typer.Option(
            "--group",
            metavar="GROUP",
            callback=checked_by(check_group_name),
            help="Share the rows with this group's other members, and go on where it left off.",
        ),
    ] = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Print a table's committed rows as JSON lines.

    Each partition's rows come in order. Those of --last come oldest first across partitions.

    Example: newsreel tables read rides --last 100 --follow
    """
    from newsreel.cli.common.reading import print_as_member, print_records
    from newsreel.client.tables import find_table

    if group is not None and options.position is not None:
        raise UsageError("both --group and --position are given. Choose one.")
    with open_client(broker, data, create=False) as client:
        selector = find_table(client, table).selector
        if group is None:
            print_records(client, selector, options)
        else:
            print_as_member(client, selector, options, group)

"""`newsreel tables read`."""

from typing import Annotated

import typer

from newsreel.cli.common.options import option_group
from newsreel.cli.common.output import BrokerOption, DataOption, open_client
from newsreel.cli.common.record_options import RecordOptions, read_record_options


@option_group(read_record_options, into="options")
def read(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="The table to print.")],
    options: RecordOptions,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Print a table's committed rows as JSON lines.

    Each partition's rows come in order. Those of --last come oldest first across partitions.

    Example: newsreel tables read rides --last 100 --follow
    """
    from newsreel.cli.common.reading import print_records
    from newsreel.client.tables import find_table

    with open_client(broker, data, create=False) as client:
        print_records(client, find_table(client, table).selector, options)

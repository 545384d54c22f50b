"""`newsreel tables`: the journals that share a `table` label, taken together."""

import typer

from newsreel.cli.tables.changes import create, delete
from newsreel.cli.tables.ddl import ddl
from newsreel.cli.tables.export import export
from newsreel.cli.tables.listing import list_

tables = typer.Typer(help="Work on the tables that journals make up.")
tables.command()(create)
tables.command()(delete)
tables.command()(ddl)
tables.command()(export)
tables.command("list")(list_)

"""`newsreel tables`."""

import typer

from newsreel.cli.tables.changes import alter, apply, create, delete
from newsreel.cli.tables.ddl import ddl
from newsreel.cli.tables.export import export
from newsreel.cli.tables.listing import list_, show
from newsreel.cli.tables.reading import read

tables = typer.Typer(help="Make, change and look at tables.")
tables.command()(create)
tables.command()(alter)
tables.command()(apply)
tables.command()(delete)
tables.command()(ddl)
tables.command()(export)
tables.command("list")(list_)
tables.command()(show)
tables.command()(read)

"""`newsreel shards`."""

import typer

from newsreel.cli.shards import listing, recovery, rewind, specs

shards = typer.Typer(help="List and operate on the shards of consumer applications.")
shards.command()(specs.apply)
shards.command()(specs.edit)
shards.command("list")(listing.list_shards)
shards.command()(recovery.retry)
shards.command()(rewind.rewind)
shards.command()(recovery.forget)
shards.command()(recovery.prune)
shards.command()(recovery.restore)

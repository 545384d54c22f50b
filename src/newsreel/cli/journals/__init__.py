"""`newsreel journals`."""

import typer

from newsreel.cli.journals import content, files, lifecycle, listing, specs

journals = typer.Typer(help="Create, list, append to and read journals.")
journals.command("list")(listing.list_journals)
for _command in (
    specs.apply,
    specs.edit,
    lifecycle.delete,
    content.append,
    content.read,
    listing.fragments,
    lifecycle.flush,
    files.verify,
    files.prune,
    files.restore,
    lifecycle.suspend,
    lifecycle.reset_head,
):
    journals.command()(_command)

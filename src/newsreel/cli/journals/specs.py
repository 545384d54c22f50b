"""`newsreel journals apply` and `edit`: specs as YAML files."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from newsreel.cli.common.editing import FilesOption, ForceOption, edit_specs, read_specs
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    DryRunOption,
    NamesArgument,
    SelectorOption,
    choose_journals,
    note,
    note_dry_run,
    open_client,
    print_table,
)
from newsreel.model.spec import Change
from newsreel.model.values import Applied

if TYPE_CHECKING:
    from newsreel.blocking import Client


def apply(
    files: FilesOption = None,
    dry_run: DryRunOption = False,
    force: ForceOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Create, update or delete journals from YAML specs.

    Only a name is required, and applying twice is harmless:

    \b
      echo 'name: rides/part=000' | newsreel journals apply
    """
    from newsreel.model.spec_yaml import parse_specs

    changes = read_specs(files, parse_specs)
    if force:
        changes = [replace(change, revision=None) for change in changes]
    with open_client(broker, data, create=not dry_run) as client:
        print_applied(client.apply(*changes, dry_run=dry_run))
    note_dry_run(dry_run)


def print_applied(results: Sequence[Applied]) -> None:
    print_table(("NAME", "OUTCOME"), ((result.name, result.outcome) for result in results))


def edit(
    names: NamesArgument = None,
    selector: SelectorOption = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Change specs in your editor ($VISUAL or $EDITOR).

    A journal that someone else changes meanwhile is not overwritten.
    """
    from newsreel.model.spec_yaml import format_specs, parse_specs

    with open_client(broker, data, create=False) as client:
        journals = choose_journals(client, names, selector, default_all=True)
        listed = {one.name: Change(one.name, one.spec, one.revision) for one in journals}
        apply_edits = functools.partial(_apply_edits, client, listed)
        edit_specs("journal", format_specs(journals), parse_specs, apply_edits)


def _apply_edits(client: "Client", listed: dict[str, Change], edited: list[Change]) -> None:
    changes = [change for change in edited if change != listed.get(change.name)]
    # An entry without a revision must not replace a journal that the editor never showed.
    changes = [_conditional(change, listed.get(change.name)) for change in changes]
    if changes:
        print_applied(client.apply(*changes))
    else:
        note("Nothing changed.")


def _conditional(change: Change, listed: Change | None) -> Change:
    if change.revision is not None:
        return change
    return replace(change, revision=listed.revision if listed else 0)

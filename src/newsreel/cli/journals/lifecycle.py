"""`newsreel journals delete`, `reset-head`, `flush` and `suspend`."""

from typing import Annotated

import typer

from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    NamesArgument,
    SelectorOption,
    YesOption,
    choose_journals,
    confirm,
    note,
    open_client,
    print_table,
)
from newsreel.cli.journals.specs import print_applied
from newsreel.model.names import is_internal
from newsreel.model.spec import Change


def delete(
    names: NamesArgument = None,
    selector: SelectorOption = None,
    yes: YesOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Delete journals, but not their files in the store.

    With a selector, it asks first.
    """
    with open_client(broker, data, create=False) as client:
        chosen = choose_journals(client, names, selector)
        if selector is not None and not yes:
            confirm("delete", "journals", (one.name for one in chosen))
        changes = (Change(journal.name, None, journal.revision) for journal in chosen)
        print_applied(client.apply(*changes))


def reset_head(
    names: NamesArgument = None,
    selector: SelectorOption = None,
    yes: YesOption = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Allow appends again after every replica of a journal is lost.

    The head moves past any offset that may have been used, and readers are told of the gap.
    A healthy journal is left as it is. With a selector, it asks first.
    """
    with open_client(broker, data, create=False) as client:
        # No listing has a coordinator's log, but its error names it.
        if names and selector is None and all(map(is_internal, names)):
            chosen = names
        else:
            chosen = [one.name for one in choose_journals(client, names, selector)]
        if selector is not None and not yes:
            confirm("reset", "journals", chosen)
        print_table(("NAME", "HEAD"), ((name, client.reset_head(name)) for name in chosen))


def flush(
    names: NamesArgument = None,
    selector: SelectorOption = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Put all that was appended so far into the store's files now.

    Brokers otherwise wait until a fragment is full, or its flush_interval has passed.
    """
    with open_client(broker, data, create=False) as client:
        chosen = choose_journals(client, names, selector)
        heads = {one.name: client.head(one.name).offset for one in chosen}
        for name in heads:
            client.flush(name)
    print_table(("NAME", "STORED TO"), heads.items())


def suspend(
    names: NamesArgument = None,
    selector: SelectorOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Suspend those with unstored bytes too.")
    ] = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Free idle journals' brokers. A journal stays readable, and an append wakes it."""
    with open_client(broker, data, create=False) as client:
        chosen = choose_journals(client, names, selector)
        results = {one.name: client.suspend(one.name, force=force) for one in chosen}
    states = ((name, "suspended" if done else "active") for name, done in results.items())
    print_table(("NAME", "STATE"), states)
    if not all(results.values()):
        note("Journals with unstored bytes stay active. Add --force to suspend them too.")

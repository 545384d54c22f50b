"""`newsreel journals`: listing journals and their fragments, and operating on them."""

import datetime
import enum
from typing import Annotated, Any

import msgspec
import typer

from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    NamesArgument,
    Output,
    OutputOption,
    SelectorOption,
    YesOption,
    choose_journals,
    confirm,
    note,
    open_client,
    print_json,
    print_table,
)
from newsreel.cli.journals import content as journal_io
from newsreel.cli.journals import files as lake
from newsreel.cli.journals import specs as journal_specs
from newsreel.model.fragment import Fragment
from newsreel.model.labels import values_of
from newsreel.model.spec import Change
from newsreel.model.units import format_size
from newsreel.model.values import Journal

journals = typer.Typer(help="Create, list, append to and read journals.")


class ListOutput(enum.StrEnum):
    TABLE = "table"
    JSON = "jsonl"
    YAML = "yaml"


def list_journals(
    names: NamesArgument = None,
    selector: SelectorOption = None,
    output: Annotated[
        ListOutput, typer.Option("--output", "-o", help="jsonl has one journal a line.")
    ] = ListOutput.TABLE,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """List journals, with their brokers and labels. Their stores are checked too."""
    with open_client(broker, data, create=False) as client:
        found = choose_journals(client, names, selector, default_all=True, allow_none=True)
        scope = f"name in ({','.join(names)})" if names else selector or ""
        health = {} if output is ListOutput.YAML else client.store_health(scope)
    failing = {url: error for url, error in health.items() if error}
    if output is ListOutput.YAML:
        from newsreel.model.spec_yaml import format_specs

        print(format_specs(found), end="")
    elif output is ListOutput.JSON:
        for journal in found:
            errors = {url: failing[url] for url in journal.stores if url in failing}
            fields = msgspec.structs.asdict(journal)
            print_json({"name": journal.name} | fields | {"store_errors": errors})
    else:
        rows = (_journal_row(journal, failing) for journal in found)
        print_table(("NAME", "STATE", "ROUTE", "LABELS"), rows)
    for error in failing.values():
        note(f"warning: {error}")
    if stalled := [journal for journal in found if journal.stalled]:
        first = stalled[0]
        note(f"warning: {len(stalled)} stalled, such as {first.name!r}: {first.stalled}")


def _journal_row(journal: Journal, failing: dict[str, str]) -> tuple[str, ...]:
    labels = journal.spec.labels
    pairs = [
        f"{name}={value}" if value else name for name in labels for value in values_of(labels, name)
    ]
    assigned = "stalled" if journal.stalled else "active" if journal.route else "unassigned"
    state = "suspended" if journal.suspended else assigned
    if failing.keys() & journal.stores:
        state += ",store-failing"
    return journal.name, state, ",".join(journal.route) or "-", ",".join(pairs) or "-"


def fragments(
    names: NamesArgument = None,
    selector: SelectorOption = None,
    output: OutputOption = Output.TABLE,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """List the files that hold journals. Spans that only brokers hold so far show too."""
    with open_client(broker, data, create=False) as client:
        chosen = choose_journals(client, names, selector, default_all=True, allow_none=True)
        found = (fragment for journal in chosen for fragment in client.fragments(journal.name))
        if output is Output.JSON:
            for fragment in found:
                print_json(msgspec.structs.asdict(fragment) | {"stored": fragment.stored})
            return
        headers = ("JOURNAL", "BEGIN", "END", "SIZE", "STORED", "MODIFIED", "FILE")
        print_table(headers, map(_fragment_row, found), right=(3, 4))


def _fragment_row(fragment: Fragment) -> tuple[Any, ...]:
    size = format_size(fragment.end - fragment.begin)
    span = (fragment.journal, fragment.begin, fragment.end, size)
    if not fragment.stored:
        return (*span, "-", "-", "(in spool)")
    from newsreel.store.urls import local_folder

    modified = datetime.datetime.fromtimestamp(fragment.mod_time, datetime.UTC)
    folder = local_folder(fragment.store)
    file = folder / fragment.path if folder else fragment.store.partition("?")[0] + fragment.path
    return (*span, format_size(fragment.stored_size), f"{modified:%FT%TZ}", file)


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
        journal_specs.print_applied(client.apply(*changes))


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
        chosen = choose_journals(client, names, selector)
        if selector is not None and not yes:
            confirm("reset", "journals", (one.name for one in chosen))
        print_table(("NAME", "HEAD"), ((one.name, client.reset_head(one.name)) for one in chosen))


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


journals.command("list")(list_journals)
for _command in (
    journal_specs.apply,
    journal_specs.edit,
    delete,
    journal_io.append,
    journal_io.read,
    fragments,
    flush,
    lake.verify,
    lake.prune,
    lake.restore,
    suspend,
    reset_head,
):
    journals.command()(_command)

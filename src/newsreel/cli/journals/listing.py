"""`newsreel journals list` and `fragments`."""

import datetime
from typing import Annotated, Any

import msgspec
import typer

from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    ListOutput,
    NamesArgument,
    Output,
    OutputOption,
    SelectorOption,
    choose_journals,
    note,
    open_client,
    print_json,
    print_table,
)
from newsreel.model.fragment import Fragment
from newsreel.model.labels import values_of
from newsreel.model.units import format_size
from newsreel.model.values import Journal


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

"""`newsreel journals verify`, `prune` and `restore`: the commands that work on stored files."""

import functools
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from newsreel.cli.common.options import UsageError, as_offset, checked_by, usage_errors
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    DryRunOption,
    NamesArgument,
    Output,
    OutputOption,
    SelectorOption,
    YesOption,
    ask,
    choose_journals,
    confirm,
    note,
    open_client,
    print_json,
    print_table,
    progress,
)
from newsreel.model.errors import DamagedDataError, InvalidInputError, NewsreelError
from newsreel.model.fragment import Fragment
from newsreel.model.units import format_size, parse_time
from newsreel.model.values import Restored

if TYPE_CHECKING:
    from newsreel.client.verify import Verdict


def verify(
    names: NamesArgument = None,
    selector: SelectorOption = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Check listings for gaps and overlaps; read no file.")
    ] = False,
    output: OutputOption = Output.TABLE,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Check stored files: lengths, SHA-1 sums, gaps and overlaps.

    It fails if anything is damaged or lost, or cannot be checked. It reads the stores itself, so it
    needs their credentials.
    """
    import newsreel.client.verify
    from newsreel.client.blocking import inner

    with open_client(broker, data, create=False) as client, progress("Verifying") as update:
        chosen = [one.name for one in choose_journals(client, names, selector, default_all=True)]
        verdicts = inner(client).call(
            newsreel.client.verify.verify, chosen, read=not quick, progress=update
        )
    if output is Output.JSON:
        for verdict in verdicts:
            print_json(msgspec.structs.asdict(verdict) | {"sound": verdict.is_sound})
    else:
        _print_verdicts(verdicts)
    if faulty := sum(not verdict.is_sound for verdict in verdicts):
        raise DamagedDataError(f"{faulty} of {len(verdicts)} journals did not verify.")


def _print_verdicts(verdicts: list["Verdict"]) -> None:
    rows = (
        (one.journal, "ok" if one.is_sound else "FAILED", one.files, format_size(one.size))
        for one in verdicts
    )
    print_table(("JOURNAL", "RESULT", "FILES", "SIZE"), rows, right=(3,))
    findings = [
        (one.journal, found.kind, found.begin, found.end, found.detail)
        for one in verdicts
        for found in one.findings
    ]
    if findings:
        print()
        print_table(("JOURNAL", "RANGE IS", "BEGIN", "END", "DETAIL"), findings)


def prune(
    names: NamesArgument = None,
    selector: SelectorOption = None,
    begin: Annotated[
        int | None,
        typer.Option(metavar="N", parser=as_offset, help="Keep the bytes before this offset."),
    ] = None,
    end: Annotated[
        int | None, typer.Option(metavar="N", parser=as_offset, help="Keep the bytes from this on.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            callback=checked_by(parse_time),
            help="Keep the files stored before this.",
        ),
    ] = None,
    before: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            callback=checked_by(parse_time),
            help="Keep the files stored from this on.",
        ),
    ] = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    output: OutputOption = Output.TABLE,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Delete stored files for good.

    Those past their retention go, or those wholly within the span that is given. For a span with a
    selector, it asks first; retention takes only what brokers would delete anyway. Readers that
    cross the span are told that it was pruned.

    A TIME is a date, a time such as 2024-01-31T12:00:00Z, or an age such as 36h.
    """
    from newsreel.store.bookkeeping import why_kept

    first, last = (None if text is None else parse_time(text) for text in (since, before))
    by_retention = end is None and last is None
    if by_retention and (begin is not None or first is not None):
        raise UsageError("the span has no end. Add --end or --before.")
    if first is not None and last is not None and first > last:
        raise UsageError("--since is later than --before. Swap them.")
    if begin is not None and end is not None and end < begin:
        raise UsageError("--end is before --begin. Swap them.")
    pruned = {}
    with open_client(broker, data, create=False) as client:
        chosen = choose_journals(client, names, selector)
        if len(chosen) > 1 and (begin, end) != (None, None):
            raise UsageError("offsets belong to one journal. Name one, or give times.")
        if selector is not None and not (by_retention or dry_run or yes):
            confirm("prune", "journals", (one.name for one in chosen))
        try:
            for journal in chosen:
                if reason := why_kept(journal.name):
                    note(reason)
                    continue
                if by_retention and not journal.spec.fragment.retention:
                    note(f"{journal.name} has no retention. Set one, or add --before or --end.")
                start = begin or 0
                if first is not None:
                    start = max(start, client.offset_at(journal.name, first))
                remove = functools.partial(client.prune, journal.name, before=last, dry_run=dry_run)
                pruned[journal.name] = remove(begin=start, end=end)
        finally:
            # What is gone is gone, even if a later journal fails.
            _print_pruned(pruned, output)
    if dry_run:
        note("This was a dry run: nothing was deleted.")


def _print_pruned(pruned: dict[str, list[Fragment]], output: Output) -> None:
    if output is Output.JSON:
        for files in pruned.values():
            for file in files:
                print_json(file)
    elif pruned:
        rows = (
            (name, len(files), format_size(sum(file.stored_size for file in files)), *_span(files))
            for name, files in pruned.items()
        )
        print_table(("JOURNAL", "FILES", "STORED", "BEGIN", "END"), rows, right=(2, 3, 4))


def _span(files: list[Fragment]) -> tuple[object, object]:
    return (files[0].begin, max(file.end for file in files)) if files else ("-", "-")


def restore(
    store: Annotated[
        str | None,
        typer.Argument(metavar="STORE", help="A store's URL or folder; by default the cluster's."),
    ] = None,
    selector: SelectorOption = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Mount journals that another cluster still writes.")
    ] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    output: OutputOption = Output.TABLE,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Bring back the journals that a store holds.

    Their specs and schemas come too. The cluster that wrote them must be gone for good, unless you
    add --read-only. It asks before it takes over a STORE that you name.
    """
    from newsreel.store.urls import normalise

    # A relative path is the user's, not the broker's.
    with usage_errors():
        url = None if store is None else normalise(store)
    with open_client(broker, data) as client:
        run = functools.partial(client.restore, url, selector or "", read_only=read_only)
        if url is not None and not (read_only or dry_run or yes):
            _confirm_takeover(url, run(dry_run=True))
        with progress("Restoring"):
            restored = run(dry_run=dry_run)
    if not restored:
        raise InvalidInputError(
            f"no journal in the store matches {selector!r}. Check the selector."
        )
    if output is Output.JSON:
        for one in restored:
            print_json(one)
    else:
        rows = ((one.name, one.outcome, "-" if one.head is None else one.head) for one in restored)
        print_table(("NAME", "OUTCOME", "HEAD"), rows, right=(2,))
    if any(one.outcome == "reset" for one in restored):
        note(
            "A journal is reset if its cluster did not stop cleanly: its head skips every offset "
            "that may have been used. `newsreel journals verify` names the gap."
        )
    if dry_run:
        note("This was a dry run: nothing was restored.")
    if failed := [one for one in restored if one.problem]:
        causes = "".join(f"\n  {one.name}: {one.problem}" for one in failed)
        raise NewsreelError(f"some journals failed. Mend each cause, and restore again:{causes}")


def _confirm_takeover(store: str, planned: list[Restored]) -> None:
    """One forgotten --read-only would have two clusters write and prune the same files."""
    if count := sum(one.outcome in ("restored", "reset") for one in planned):
        note(f"This cluster would write and prune {count} of the journals in {store}")
        ask(
            "Is the cluster that wrote them gone for good?",
            "add --yes if the cluster that wrote them is gone for good, or else --read-only.",
        )

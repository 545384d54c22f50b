"""Input that is gone: a run refuses to pass over it, and a rebuild loses the rows made of it."""

from collections.abc import Collection, Iterator, Mapping

from newsreel.client.blocking import BlockingJournalClient
from newsreel.model.errors import GapError
from newsreel.model.labels import TABLE
from newsreel.model.values import Journal
from newsreel.spark.pipeline.planning.plan import digest
from newsreel.store.index import FragmentIndex
from newsreel.tables.pipeline_status import Progress


def lacking(client: BlockingJournalClient, inputs: Mapping[str, str]) -> str:
    """A digest that changes whenever more of these tables is gone."""
    return digest(sorted(gone for each in inputs.values() for gone in _gone(client, each)))


def lost_inputs(
    client: BlockingJournalClient,
    inputs: Mapping[str, str],
    progress: Progress | None,
    lacked: str | None,
    but: Collection[str],
) -> list[str]:
    """A clause for each table, other than those in `but`, that has lost rows which a build read.

    `lacked` is what `lacking` gave when the build began.
    """
    found: dict[str, str] = {}
    for name, (id, _) in progress.tables.items() if progress else ():
        journals = client.journals(f"{TABLE}={name}")
        if not journals:
            found[name] = f"{name!r} has been deleted"
        elif any(one.table and one.table.id not in ("", id) for one in journals):
            found[name] = f"{name!r} was deleted and made again"
    if lacked != lacking(client, inputs):
        for name, selector in inputs.items():
            if fates := sorted({fate for *_, fate in _gone(client, selector)}):
                found.setdefault(name, f"part of {name!r} has been {' or '.join(fates)}")
    # A journal may be in no table, and release 0.1.0 noted no table's id.
    if progress and found.keys().isdisjoint(progress.sources):
        existing = {one.name for one in client.journals()}
        for journal, offset in progress.offsets.items():
            is_gone = journal not in existing or client.head(journal).offset < offset
            if offset and is_gone and journal.partition("/")[0] not in but:
                found[journal] = f"the journal {journal!r} has been deleted"
    return [clause for name, clause in found.items() if name not in but]


def describe_loss(clauses: list[str]) -> str:
    """A sentence to add to another, or ""."""
    return f" A rebuild loses rows, because {' and '.join(clauses)}." if clauses else ""


def check_inputs(
    client: BlockingJournalClient, table: str, sources: Mapping[str, str], progress: Progress | None
) -> None:
    """Refuse to begin unless all that the table's query has yet to read is still there."""
    for gap in unread_gaps(client, sources, progress):
        raise GapError(
            f"{gap} Restore them, go on without their rows by giving the table `skip_gaps: true`, "
            f"or run with `--rebuild {table}` to compute it again from what is left.",
            **vars(gap),
        )


def unread_gaps(
    client: BlockingJournalClient, sources: Mapping[str, str], progress: Progress | None
) -> Iterator[GapError]:
    offsets, tables = (progress.offsets, progress.tables) if progress else ({}, {})
    journals = {j.name: j for selector in sources.values() for j in client.journals(selector)}
    new = [name for name, one in journals.items() if one.table and one.table.name in tables]
    for name, offset in (dict.fromkeys(new, 0) | offsets).items():
        if name not in journals or client.head(name).offset < offset:
            yield GapError(
                f"the checkpoint is at offset {offset} of {name!r}, but those bytes were deleted, "
                "or their journal no longer matches the selector.",
                journal=name,
                begin=0,
                end=offset,
                reason="lost",
            )
            continue
        for begin, end, reason in _missing(client, journals[name], offset):
            yield GapError(
                f"offsets {begin} to {end} of {name!r} were {reason} before the query read them.",
                journal=name,
                begin=begin,
                end=end,
                reason=reason,
            )


def _gone(client: BlockingJournalClient, selector: str) -> set[tuple[str, int, int, str]]:
    """Ranges of journals, each with its fate."""
    journals = client.journals(selector)
    former = {name for one in journals if one.table for name in one.table.former}
    deleted = {(name, 0, 0, "deleted") for name in former - {one.name for one in journals}}
    return deleted | {(one.name, *gap) for one in journals for gap in _missing(client, one, 0)}


def _missing(
    client: BlockingJournalClient, journal: Journal, offset: int
) -> Iterator[tuple[int, int, str]]:
    head = client.head(journal.name).offset
    for begin, end in FragmentIndex(client.fragments(journal.name, offset)).missing(offset, head):
        yield begin, end, "pruned" if begin < journal.first else "lost"

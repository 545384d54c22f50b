"""Input that is gone: a run refuses to pass over it, and a rebuild loses the rows made of it."""

from collections.abc import Mapping

from newsreel.client.blocking import BlockingJournalClient
from newsreel.model.epoch import PRUNED
from newsreel.model.errors import GapError
from newsreel.store.index import FragmentIndex
from newsreel.tables.pipeline_status import Progress

REBUILD_LOSES = "A rebuild loses the rows whose input has since been pruned or deleted."


def pruned_tables(client: BlockingJournalClient, selectors: Mapping[str, str]) -> list[str]:
    """Those of these tables that no longer have all their history."""
    return [
        name
        for name, selector in selectors.items()
        if any(gap.reason == PRUNED for each in client.journals(selector) for gap in each.gaps)
    ]


def describe_loss(pruned: list[str]) -> str:
    if not pruned:
        return REBUILD_LOSES
    names = " and ".join(map(repr, pruned))
    return f"Part of {names} has been pruned, and a rebuild loses the rows that came from it."


def check_inputs(
    client: BlockingJournalClient, table: str, sources: Mapping[str, str], progress: Progress | None
) -> None:
    """Refuse to begin unless all that the table's query has yet to read is still there."""
    offsets = progress.offsets if progress else {}
    journals = {j.name: j for selector in sources.values() for j in client.journals(selector)}
    remedy = (
        "Restore them, go on without their rows by giving the table `skip_gaps: true`, or run "
        f"with `--rebuild {table}` to compute it again. {REBUILD_LOSES}"
    )
    for name, offset in offsets.items():
        if name not in journals or (head := client.head(name).offset) < offset:
            raise GapError(
                f"the checkpoint is at offset {offset} of {name!r}, but those bytes were deleted, "
                f"or their journal no longer matches the selector. {remedy}",
                journal=name,
                begin=0,
                end=offset,
                reason="lost",
            )
        for begin, end in FragmentIndex(client.fragments(name, offset)).missing(offset, head):
            reason = "pruned" if begin < journals[name].first else "lost"
            raise GapError(
                f"offsets {begin} to {end} of {name!r} were {reason} before the query read them. "
                + remedy,
                journal=name,
                begin=begin,
                end=end,
                reason=reason,
            )

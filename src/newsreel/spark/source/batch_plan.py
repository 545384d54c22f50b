"""Planning a batch read: all that a table has committed so far."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

from newsreel.client.tables import Table
from newsreel.formats.framing import JSON_LINES
from newsreel.model.errors import NewsreelError
from newsreel.model.fragment import Fragment
from newsreel.spark.options import SourceOptions
from newsreel.spark.source.block_index import BlockIndex, JournalSpan
from newsreel.spark.source.journal_plan import committed_steps, first_positions
from newsreel.spark.source.latest import latest_tables, latest_tasks
from newsreel.spark.source.path_columns import path_values
from newsreel.spark.source.tasks import Step, Task, pack
from newsreel.spark.workers.connections import client_for
from newsreel.store.index import FragmentIndex

# For the path values of each fragment, whether the query may need rows that have them.
Choose: TypeAlias = Callable[[Sequence[dict[str, str]]], Sequence[bool]]


@dataclasses.dataclass(frozen=True)
class BatchPlan:
    """`files` are whole plain files, whose rows are in none of the `tasks`."""

    files: list[Fragment]
    tasks: list[Task]


def plan_batch(
    index: BlockIndex,
    table: Table,
    options: SourceOptions,
    heads: dict[str, int],
    choose: Choose | None = None,
) -> BatchPlan:
    """It has at least the rows that `choose` asks for, and perhaps others."""
    starts = first_positions(client_for(options.broker), options, heads)
    wholes = {name: JournalSpan(name, starts[name].offset, head) for name, head in heads.items()}
    latest = latest_tables(table)
    keyed = {name for each in latest for name in each.journals}
    fragments = [each for whole in wholes.values() for each in index.covering(whole)]
    chosen = set(fragments)
    if choose is not None:
        verdicts = choose(list(map(path_values, fragments)))
        chosen = {each for each, is_needed in zip(fragments, verdicts, strict=True) if is_needed}
    parts = {name: _parts(index, whole, chosen, name in keyed) for name, whole in wholes.items()}
    for each in latest:
        # A row in a folder that was not chosen may replace one that was.
        if not each.is_divisible(map(wholes.__getitem__, each.journals)):
            parts |= {name: [wholes[name]] for name in each.journals}
    index.prepare([span for spans in parts.values() for span in spans])
    for name, spans in parts.items():
        if spans != [wholes[name]] and not all(_stands_alone(index, span) for span in spans):
            parts[name] = [wholes[name]]
    index.prepare([span for spans in parts.values() for span in spans])

    files: list[Fragment] = []
    tasks: list[Task] = []
    shared: list[Step] = []
    found = {
        name: [step for span in spans for step in committed_steps(index, span, options.skip_gaps)]
        for name, spans in parts.items()
    }
    for each in latest:
        spans = [wholes[name] for name in each.journals]
        steps = [step for name in each.journals for step in found.pop(name)]
        tasks += latest_tasks(each, table, index.framing, options, spans, steps)
    for steps in found.values():
        steps = [step for step in steps if not chosen.isdisjoint(step.fragments or chosen)]
        plain, others = _split_off_plain_files(index, steps)
        files += plain
        shared += others
    tasks += pack(options.broker, index.framing, shared, options.task_bytes)
    return BatchPlan(files, tasks)


def _parts(
    index: BlockIndex, whole: JournalSpan, chosen: set[Fragment], is_latest: bool
) -> list[JournalSpan]:
    """The stretches of chosen fragments; all of the journal if it cannot be read in parts."""
    fragments = index.covering(whole)
    # Nobody knows the path values of bytes that are missing.
    if FragmentIndex(fragments).missing(whole.begin, whole.end):
        return [whole]
    parts: list[JournalSpan] = []
    for fragment in filter(chosen.__contains__, fragments):
        begin = max(whole.begin, fragment.begin)
        if parts and parts[-1].end >= begin:
            begin = parts.pop().begin
        parts.append(JournalSpan(whole.journal, begin, min(whole.end, fragment.end)))
    # Only in JSON can the rest of a record that began in an earlier file not pass for a record.
    divisible = not is_latest and index.framing.content_type == JSON_LINES
    return parts if divisible or not parts else [whole]


def _stands_alone(index: BlockIndex, span: JournalSpan) -> bool:
    """Whether nothing outside it bears on its rows: they are whole, and have no UUIDs."""
    try:
        blocks = index.blocks(span)
    except NewsreelError:
        return False
    is_whole = bool(blocks) and blocks[0].starts_well and blocks[-1].end == span.end
    return is_whole and not any(block.runs for block in blocks)


def _split_off_plain_files(
    index: BlockIndex, steps: list[Step]
) -> tuple[list[Fragment], list[Step]]:
    """The plain files that some of one journal's steps cover exactly, and the other steps."""
    files, others = [], []
    place = 0
    while place < len(steps):
        step, stop = steps[place], place + 1
        file = next(iter(step.fragments), None)
        if file and file.begin == step.begin and index.is_plain(file):
            while stop < len(steps) and steps[stop - 1].end == steps[stop].begin < file.end:
                stop += 1
            if steps[stop - 1].end == file.end:
                files.append(file)
                place = stop
                continue
        others += steps[place:stop]
        place = stop
    return files, others

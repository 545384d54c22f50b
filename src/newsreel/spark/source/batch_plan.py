"""Planning a batch read: all that a table has committed so far."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from newsreel.client.tables import Table
from newsreel.formats.framing import JSON_LINES
from newsreel.model.errors import NewsreelError
from newsreel.model.fragment import Fragment
from newsreel.spark.options import SourceOptions
from newsreel.spark.schemas import PARTITION_COLUMN
from newsreel.spark.source.block_index import BlockIndex, JournalSpan
from newsreel.spark.source.bounds import EVERY_ROW, Edges, Narrowing, narrowed
from newsreel.spark.source.journal_bytes import check_unchanged
from newsreel.spark.source.journal_plan import JournalPlanner, Plan
from newsreel.spark.source.latest import latest_tables, latest_tasks
from newsreel.spark.source.path_columns import path_values
from newsreel.spark.source.tasks import Step, Task, pack
from newsreel.spark.source.whole_ends import make_whole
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
    edges: Edges,
    columns: Collection[str],
    choose: Choose | None = None,
    narrowing: Narrowing = EVERY_ROW,
) -> BatchPlan:
    """It has at least the rows that `choose` and `narrowing` ask for, and perhaps others."""
    starts = {name: edges.starts[name] for name in table.journal_names}
    ends = {name: edges.ends[name] for name in starts}
    latest = latest_tables(table)
    keyed = {name for each in latest for name in each.journals}
    # A row that a query does not use may still replace one that it would.
    for name in starts.keys() - keyed:
        starts[name], ends[name] = narrowed(index.client, name, starts[name], ends[name], narrowing)
    wholes = {name: JournalSpan(name, starts[name].offset, end) for name, end in ends.items()}
    fragments = [each for whole in wholes.values() for each in index.covering(whole)]
    chosen = set(fragments)
    if choose is not None:
        verdicts = choose([path_values(f) | {PARTITION_COLUMN: f.journal} for f in fragments])
        chosen = {each for each, is_needed in zip(fragments, verdicts, strict=True) if is_needed}
    unwanted = set(fragments) - chosen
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

    def plan(span: JournalSpan) -> Plan:
        start = replace(starts[span.journal], offset=span.begin)
        planner = JournalPlanner(index, span.journal, start, options.skip_gaps, columns)
        return planner.plan_all(span.end)

    # A journal that is read in parts has no transactions in them.
    plans = {name: plan(whole) for name, whole in wholes.items() if parts[name] == [whole]}
    make_whole(index, plans, lambda name, end: plan(wholes[name]._replace(end=end)))
    if any(one.end.offset > edges.ends[name] for name, one in plans.items()):
        check_unchanged(index.client, table)
    found = {name: one.steps for name, one in plans.items()}
    for name, spans in parts.items():
        if name not in plans:
            found[name] = [step for span in spans for step in plan(span).steps]
        else:
            wholes[name] = wholes[name]._replace(end=max(ends[name], plans[name].end.offset))

    files: list[Fragment] = []
    tasks: list[Task] = []
    shared: list[Step] = []
    for each in latest:
        spans = [wholes[name] for name in each.journals]
        steps = [step for name in each.journals for step in found.pop(name)]
        tasks += latest_tasks(each, table, index.framing, options, spans, starts, steps)
    for steps in found.values():
        steps = [one for one in steps if not (one.fragments and unwanted.issuperset(one.fragments))]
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
    if chosen.issuperset(fragments):
        return [whole]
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
        if file and file.begin == step.begin and index.is_plain(file) and not step.first_number:
            while stop < len(steps) and steps[stop - 1].end == steps[stop].begin < file.end:
                stop += 1
            if steps[stop - 1].end == file.end:
                files.append(file)
                place = stop
                continue
        others += steps[place:stop]
        place = stop
    return files, others

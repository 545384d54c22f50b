"""`newsreel run`."""

import contextlib
import math
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from newsreel.cli.common.options import UsageError, as_path
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    YesOption,
    ask,
    note,
    open_client,
    print_table,
    progress,
)
from newsreel.cli.sql.session import ConfOption, MasterOption, spark_session
from newsreel.model.errors import NewsreelError

if TYPE_CHECKING:
    from newsreel.spark.pipeline.running.runner import PipelineRun


def run(
    file: Annotated[
        Path, typer.Argument(metavar="PIPELINE.yaml", parser=as_path, help="The tables to make.")
    ],
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep handling new input until Ctrl-C.")
    ] = False,
    rebuild: Annotated[
        list[str] | None,
        typer.Option(metavar="TABLE", help="Compute a table, and those that read it, afresh."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="TABLE", help="Keep a changed table's rows, if its state still fits."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the pipeline and show its graph.")
    ] = False,
    yes: YesOption = False,
    master: MasterOption = None,
    conf: ConfOption = None,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Bring the tables of a pipeline up to date.

    Each input row is handled exactly once. A rebuild that would lose rows asks first.

    Example: newsreel run pipeline.yaml
    """
    from newsreel.spark.pipeline.definition.file import read_pipeline
    from newsreel.spark.pipeline.planning.plan import check_files
    from newsreel.spark.pipeline.running.outages import MAX_OUTAGE_SECONDS, ride_out
    from newsreel.spark.pipeline.running.runner import PipelineRun, check_computed

    for name in set(rebuild or ()) & set(keep or ()):
        raise UsageError(f"--rebuild and --keep both name {name!r}. Choose one.")
    pipeline = read_pipeline(file)
    check_computed(pipeline, rebuild or (), keep or ())
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(open_client(broker, data, create=not dry_run))
        max_outage = MAX_OUTAGE_SECONDS
        if follow:
            # After a power cut, the brokers may be slower to start than this.
            ride_out(client.brokers, threading.Event(), max_outage)
            # Nothing would start a dead embedded broker again.
            if broker or (data is None and os.environ.get("NEWSREEL_BROKER")):
                max_outage = math.inf
        with progress("Checking the files") as update:
            files = check_files(client, pipeline)
            spark = None
            if len(files) < len(pipeline.tables):
                update(description="Starting Spark")
                spark = stack.enter_context(spark_session(client.url, master, conf))
                update(description="Checking the queries")
            work = PipelineRun(
                spark, client, pipeline, files, rebuild=rebuild or (), keep=keep or ()
            )
        for name, causes in work.losses.items():
            note(f"Rebuilding {name} loses rows, because {' and '.join(causes)}.")
        if dry_run:
            _print_graph(work)
            return
        if work.losses and not yes:
            ask(
                "Rebuild without those rows?",
                "a rebuild would lose rows whose input is pruned or gone, so nothing was changed. "
                "Restore that input, or add --yes to rebuild without them.",
            )
        try:
            with (
                _stop_on_signal() if follow else contextlib.nullcontext() as stop,
                progress("") as update,
            ):
                work.execute(lambda text: update(description=text), stop, max_outage, note)
        except NewsreelError:
            # What did commit stays, and no later run would report it.
            if any(each.rows_in or each.rows_out for each in work.counts()):
                print_counts(work)
            raise
    for name in work.replaced:
        note(f"Rebuilt {name}. The files of its earlier build are still in the store.")
    print_counts(work)


@contextlib.contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """An event that the first Ctrl-C or SIGTERM sets. A second one acts as usual."""
    stop = threading.Event()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def ask_to_stop(*_: object) -> None:
        restore()
        stop.set()

    for number in before:
        signal.signal(number, ask_to_stop)
    try:
        yield stop
    finally:
        restore()


def print_counts(work: "PipelineRun") -> None:
    counts = work.counts()
    columns = {
        "ROWS IN": [each.rows_in for each in counts],
        "ROWS OUT": [each.rows_out for each in counts],
    }
    if any(set_aside := [each.dead_letters for each in counts]):
        columns["DEAD LETTERS"] = set_aside
    if any(late := [each.late for each in counts]):
        columns["TOO LATE"] = late
    if any(future := [each.future for each in counts]):
        columns["TOO FAR AHEAD"] = future
    numbers = (map("{:,}".format, column) for column in columns.values())
    rows = zip((each.table for each in counts), *numbers, strict=True)
    print_table(("TABLE", *columns), rows, right=range(1, len(columns) + 1))
    letters = {query.name: query.table.letters for query in work.plan.queries}
    for each in counts:
        if each.dead_letters and each.table in letters:
            note(f"The rows that {each.table} set aside are in {letters[each.table]}.")
    broken = [
        (each.table, expectation.name, expectation.otherwise, f"{count:,}")
        for each in counts
        for expectation, count in each.broken
    ]
    if broken:
        print()
        print_table(("TABLE", "EXPECTATION", "OTHERWISE", "BROKEN BY"), broken, right=(3,))


def _print_graph(work: "PipelineRun") -> None:
    from newsreel.spark.pipeline.planning.drawing import draw

    print_table(("TABLE", "NOTES"), draw(work.plan, work.replaced))

"""Measures newsreel beside its peers, and prints the tables: `python -m benchmarks.peers`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import jars, setting, tables, works
from benchmarks.peers.arena import Arena
from benchmarks.peers.results import Results
from benchmarks.peers.rounds import run_rounds
from benchmarks.peers.servers import gazette
from benchmarks.peers.work import Contender, Work
from newsreel.programs.tools import find_program
from tests.gateway.gazette.programs import program
from tests.harness.chaos import network


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("works", nargs="*", metavar="WORK", help=f"by default all: {', '.join(works.NAMES)}")
    add("--replicas", type=int, choices=(1, 3), help="by default both")
    add("--only", action="append", metavar="TEXT", help="only contenders with this in their label")
    add("--rounds", type=int, help="in place of each work's own number")
    add("--warm-ups", type=int, help="rounds that do not count, in place of each work's own number")
    add("--scale", type=float, default=1.0, help="multiplies the size of each trial")
    add("--gazette", type=program, metavar="PATH", help="Gazette's broker, to measure it too")
    add("--gazette-etcd", type=program, metavar="PATH", help="etcd 3.5 or later, for Gazette")
    add("--json", type=Path, default=Path("build/benchmarks.json"), help="where samples go")
    add("--keep", action="store_true", help="keep that file's samples of the works not run now")
    options = parser.parse_args()
    if unknown := set(options.works) - set(works.NAMES):
        parser.error(f"no work is called {min(unknown)!r}. Choose from {', '.join(works.NAMES)}.")
    if options.gazette and not options.gazette_etcd:
        parser.error("--gazette needs --gazette-etcd: Gazette refuses an etcd older than 3.5.")
    options.works = options.works or works.NAMES
    rounds = 1 if options.rounds is None else options.rounds
    if not (options.scale > 0 and rounds > 0 and (options.warm_ups or 0) >= 0):
        parser.error("--scale and --rounds must be above 0, and --warm-ups at least 0.")
    if options.keep and options.only:
        parser.error("--keep replaces whole works, so with --only it would drop the rivals.")
    if options.keep and not options.json.exists():
        parser.error(f"there is no {options.json} to keep samples of. Leave out --keep.")
    if options.replicas and not any(
        options.replicas in works.load(name).replicas for name in options.works
    ):
        parser.error(f"these works do not run with --replicas {options.replicas}. Leave it out.")
    for work in map(works.load, options.works if options.only else ()):
        if not contenders(work, options):
            labels = "; ".join(each.label for each in work.contenders)
            parser.error(f"--only matches none of a work's contenders, which are: {labels}.")
    return options


def contenders(work: Work, options: argparse.Namespace) -> list[Contender]:
    present = (each for each in work.contenders if options.gazette or each.system != "gazette")
    return [each for each in present if any(text in each.label for text in options.only or [""])]


def runs(peer: str, options: argparse.Namespace) -> bool:
    chosen = (each for name in options.works for each in contenders(works.load(name), options))
    return any(peer in (each.system, each.label.lower()) for each in chosen)


def make_ready(options: argparse.Namespace) -> None:
    """Fetch all that is needed. Gazette listens on every interface, so then leave the network."""
    if network.is_private():
        network.raise_loopback()
        os.environ[gazette.PROGRAM] = str(options.gazette)
        os.environ[gazette.ETCD] = str(options.gazette_etcd)
        return
    find_program("etcd", "etcd>=3.4")
    if runs("kafka", options):
        jars.folder_of(jars.KAFKA)
    for name in options.works:
        works.prepare(name)
    if options.gazette:
        try:
            network.become_private()
        except network.NoNamespacesError as error:
            sys.exit(f"error: {error}")


def main() -> None:
    options = parse_options()
    make_ready(options)
    results = Results.load_or_exit(options.json) if options.keep else Results()
    results.setting |= setting.describe(with_nats=runs("nats", options))
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for replicas in [options.replicas] if options.replicas else (1, 3):
        with (
            tempfile.TemporaryDirectory() as folder,
            Arena(Path(folder), replicas, options.scale) as arena,
        ):
            for name in options.works:
                work = works.load(name)
                if replicas not in work.replicas:
                    continue
                print(f"{name}, replicas: {replicas}", file=sys.stderr)
                chosen = contenders(work, options)
                rounds = options.rounds or work.rounds
                warm_ups = work.warm_up_rounds if options.warm_ups is None else options.warm_ups
                results.add(replicas, name, run_rounds(arena, chosen, rounds, warm_ups))
                results.save(options.json)
    print(tables.details(results), tables.summary(results), sep="\n\n")


if __name__ == "__main__":
    main()

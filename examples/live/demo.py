"""Publish bike rides, follow them with a windowed pipeline, and watch the result change.

python examples/live/demo.py      # until Ctrl-C
"""

import contextlib
import dataclasses
import datetime
import math
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table

import newsreel

STATIONS = ("Aker Brygge", "Grünerløkka", "Majorstuen", "Sagene", "Tøyen")
SCHEMA = {"station": "string", "started": "timestamp", "minutes": "double"}
WINDOWS_SHOWN = 8


@dataclasses.dataclass
class Count:
    start: datetime.datetime
    station: str
    rides: int


def generate(client, stop):
    """About 50 rides a second. Each station has its rush, and some rides are reported late."""
    with client.publisher("table=bike_rides") as publisher:
        while not stop.wait(random.expovariate(50)):
            rush = [1.2 + math.sin(time.time() / 10 + place) for place in range(len(STATIONS))]
            [station] = random.choices(STATIONS, rush)
            started = time.time() - min(random.expovariate(1 / 2), 30)
            ride = {
                "station": station,
                "started": datetime.datetime.fromtimestamp(started, datetime.UTC),
                "minutes": round(random.uniform(3, 40), 1),
            }
            publisher.publish(ride, key=station)


def relay(pipeline, console):
    """Print the pipeline's log above the view, which would otherwise be drawn over it."""
    for line in pipeline.stderr:
        console.out(line, end="", style="dim", highlight=False)


def watch(client, pipeline, console):
    """Show each change of the result, until the pipeline ends."""
    with console.status("Starting Spark"):
        while not client.journals("table=rides_by_window"):
            if pipeline.poll() is not None:
                return
            time.sleep(0.2)
    windows = {}
    with (
        client.subscribe("table=rides_by_window", type=Count) as changes,
        Live(console=console) as live,
    ):
        while pipeline.poll() is None:
            batch = changes.poll(timeout=0.5)
            # A later row for a window and station replaces the earlier one.
            for row in (message.value for message in batch):
                windows.setdefault(row.start, {})[row.station] = row.rides
            windows = dict(sorted(windows.items())[-WINDOWS_SHOWN:])
            if batch:
                (live.update if console.is_terminal else console.print)(draw(windows))


def draw(windows):
    table = Table("UTC", title="Rides in each ten seconds", caption="Ctrl-C stops", box=None)
    for station in STATIONS:
        table.add_column(station, justify="right")
    for start, rides in windows.items():
        table.add_row(f"{start:%H:%M:%S}", *(str(rides.get(station, 0)) for station in STATIONS))
    return table


def main():
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with newsreel.connect() as client:
        if not client.journals("table=bike_rides"):
            labels = {"table": "bike_rides"}
            client.apply(newsreel.JournalSpec("bike_rides/part=000", labels, schema=SCHEMA))
        stop = threading.Event()
        generator = threading.Thread(target=generate, args=(client, stop))
        file = Path(__file__).with_name("pipeline.yaml")
        command = [
            sys.executable,
            "-m",
            "newsreel",
            "run",
            file,
            "--follow",
            "--broker",
            client.url,
        ]
        # In a session of its own, it is stopped below and not by the terminal's Ctrl-C as well.
        options = {"start_new_session": True, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **options) as pipeline:
            console = Console()
            log = threading.Thread(target=relay, args=(pipeline, console))
            log.start()
            generator.start()
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    watch(client, pipeline, console)
            finally:
                stop.set()
                pipeline.send_signal(signal.SIGINT)
                generator.join()
                log.join()
        return pipeline.returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except newsreel.NewsreelError as error:
        sys.exit(f"error: {error}")

"""Printing committed records, for `tables read` and `journals read`."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

from newsreel.blocking import Client
from newsreel.cli.common.bad_records import note_skipped
from newsreel.cli.common.output import write_out
from newsreel.cli.common.record_options import RecordOptions
from newsreel.client.blocking import inner
from newsreel.client.journals import seek
from newsreel.formats.envelope import spelled_headers, spelled_key
from newsreel.formats.json.values import printed
from newsreel.messages.blocking import Subscription
from newsreel.messages.options import Last, Numbers, Start
from newsreel.messages.position import Position
from newsreel.messages.subscribe.blocks import Message, with_metadata
from newsreel.messages.subscribe.places import gap_before
from newsreel.model.errors import DiskError, InvalidInputError, NewerFormatError, NewsreelError
from newsreel.model.units import unix_micros

_SAVE_SECONDS = 1.0
_BATCHES_AT_ONCE = 8
_LINES_AT_ONCE = 1000


def print_records(
    client: Client, selector: str, options: RecordOptions, start: Start = "beginning"
) -> None:
    """As JSON lines. `start` holds if the options give none."""

    def subscribe(start: Start, follow: bool) -> Subscription:
        return client.subscribe(
            selector,
            follow=follow,
            start=start,
            exact=True,
            bad_records=options.bad_records,
            skip_gaps=options.skip_gaps,
        )

    start = (options.position and _load_position(options.position)) or _start(options) or start
    skipped = 0
    if is_last := isinstance(start, Last):
        with subscribe(start, follow=False) as newest:
            saver = _Saver(options.position, newest)
            write_out(_oldest_first(newest, options))
            saver.advance()
            saver.save()
        start, skipped = newest.position(), newest.skipped
    if options.follow or not is_last:
        subscription = subscribe(start, options.follow)
        with subscription, contextlib.closing(_lines(subscription, options)) as lines:
            write_out(lines)
        skipped += subscription.skipped
    note_skipped(skipped)


def print_as_member(client: Client, selector: str, options: RecordOptions, group: str) -> None:
    """A batch is done once it is written out, since only then is the next asked for."""
    with client.subscribe(
        selector,
        group=group,
        follow=options.follow,
        start=_start(options) or "beginning",
        exact=True,
        bad_records=options.bad_records,
        skip_gaps=options.skip_gaps,
    ) as subscription:
        write_out(
            b"".join([_line(one, options) for one in batch]) for batch in subscription.batches()
        )
    note_skipped(subscription.skipped)


def offset_since(client: Client, name: str, seconds: float) -> int:
    """As `offset_at`, but before any gap that may have had bytes of that time."""
    since = unix_micros("--since", seconds)
    mark = inner(client).call(seek, name, time=since)
    begin = gap_before(client.journal(name), mark, since)
    return mark.sought if begin is None else begin


def _start(options: RecordOptions) -> Start | None:
    if options.last is not None:
        return Last(options.last)
    return options.since if options.numbers is None else Numbers(options.numbers)


def _oldest_first(subscription: Subscription, options: RecordOptions) -> Generator[bytes]:
    """A temporary database sorts them, on disk if they are many."""
    with contextlib.closing(sqlite3.connect("")) as db:
        try:
            db.execute("CREATE TABLE lines (time, journal, number, line)")
            rows = (
                (one.time and one.time.timestamp(), one.journal, one.number, _line(one, options))
                for one in subscription
            )
            db.executemany("INSERT INTO lines VALUES (?, ?, ?, ?)", rows)
            lines = db.execute("SELECT line FROM lines ORDER BY time, journal, number")
            while some := lines.fetchmany(_LINES_AT_ONCE):
                yield b"".join([line for (line,) in some])
        except sqlite3.OperationalError as error:
            raise DiskError(
                f"cannot sort the records: {error}. Set TMPDIR to a folder with room."
            ) from None


def _load_position(path: Path) -> Position | None:
    try:
        return Position.from_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (InvalidInputError, NewerFormatError) as error:
        raise type(error)(f"{path}: {error}", **vars(error)) from None


def _lines(subscription: Subscription, options: RecordOptions) -> Generator[bytes]:
    """JSON lines. The saved position never passes lines that the caller has not written out."""
    saver = _Saver(options.position, subscription)
    try:
        while (batch := _next_batch(subscription, options.follow)) is not None:
            yield b"".join([_line(message, options) for message in batch])
            saver.advance()
        saver.advance()
    finally:
        saver.save()


def _next_batch(subscription: Subscription, follow: bool) -> list[Message] | None:
    """Small batches that are ready go together, since each position visits every producer."""
    batch = subscription.poll(_SAVE_SECONDS) if follow else next(subscription.batches(), None)
    # The subscription raises its error again at the next call, once these lines are out.
    with contextlib.suppress(NewsreelError):
        for _ in range(_BATCHES_AT_ONCE - 1):
            if not batch or not (more := subscription.poll(0)):
                break
            batch = batch + more
    return batch


def _line(message: Message, options: RecordOptions) -> bytes:
    if options.with_metadata:
        return printed(with_metadata(message)) + b"\n"
    if not options.with_offsets:
        return printed(message.value) + b"\n"
    key, headers = spelled_key(message.key), spelled_headers(message.headers.items())
    shown: dict[str, Any]
    shown = {"value": message.value, "journal": message.journal, "offset": message.offset}
    shown |= ({} if key is None else {"key": key}) | ({"headers": headers} if headers else {})
    return printed(shown) + b"\n"


class _Saver:
    def __init__(self, path: Path | None, subscription: Subscription) -> None:
        self._path, self._subscription = path, subscription
        self._reached: Position | None = None
        self._saved: Position | None = None
        self._saved_at = float("-inf")
        # Saving at once finds an unwritable file before anything is printed.
        self.advance()

    def advance(self) -> None:
        if self._path is not None:
            self._reached = self._subscription.position()
            if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
                self.save()

    def save(self) -> None:
        if self._path is None or self._reached is None or self._reached == self._saved:
            return
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write(self._reached.to_json() + "\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path)
        except OSError as error:
            raise DiskError(
                f"cannot save the position in {self._path}: {error.strerror}. Name another file."
            ) from None
        self._saved, self._saved_at = self._reached, time.monotonic()

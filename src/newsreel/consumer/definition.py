"""Finding an application's class, and checking it before anything runs."""

import dataclasses
import importlib
import inspect
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

import msgspec

from newsreel.consumer.application import Application
from newsreel.consumer.coordination.records import ApplicationRecord
from newsreel.consumer.event_time import EventTime
from newsreel.consumer.queries import Query, queries_of
from newsreel.consumer.spec import ShardSpec, check_application_name
from newsreel.consumer.state import Store
from newsreel.formats.bad_records import skips
from newsreel.formats.keys.mapping import check_keyed_mapping
from newsreel.messages.options import check_start
from newsreel.messages.position import Position
from newsreel.model.errors import InvalidInputError, MissingExtraError, suggestion
from newsreel.model.selector import parse_selector
from newsreel.tables.making import table_specs

_HOOKS = ("open", "consume", "consume_arrow", "on_timer", "on_reset", "end_transaction", "close")
_MAX_BATCH = 1 << 16


@dataclasses.dataclass(frozen=True)
class Definition:
    """An application that was checked, with its defaults filled in."""

    cls: type[Application]
    name: str
    record: ApplicationRecord
    arrow: bool
    batch_size: int
    queries: list[Query]
    event_time: EventTime | None


def load_application(target: str) -> type[Application]:
    """The class that MODULE:CLASS or FILE.py:CLASS names. A module's only one needs no name."""
    where, _, name = target.partition(":")
    module = _import(where)
    found = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Application) and value is not Application
    }
    own = [cls for cls in found.values() if cls.__module__ == module.__name__]
    if not name and len(own) == 1:
        return own[0]
    if not found:
        raise InvalidInputError(
            f"{where} has no subclass of newsreel.consumer.Application. Define one there."
        )
    if not name:
        choices = " or ".join(f"{where}:{key}" for key in found)
        raise InvalidInputError(f"name the application to run: {choices}.")
    if name not in found:
        known = f" It has {', '.join(found)}."
        raise InvalidInputError(
            f"{where} has no subclass of newsreel.consumer.Application named {name!r}."
            f"{suggestion(name, found) or known}"
        )
    return found[name]


def _import(where: str) -> ModuleType:
    folder, name = os.getcwd(), where
    if where.endswith(".py"):
        file = Path(where).absolute()
        if not file.is_file():
            raise InvalidInputError(f"there is no file {file}. Name one, as in totals.py:Totals.")
        folder, name = str(file.parent), file.stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(name)
    except MissingExtraError:
        raise
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not name or f"{name}.".startswith(f"{missing}."):
            raise InvalidInputError(
                f"there is no module {where!r} in {folder} or on Python's path. "
                "Run this from the module's folder, or name its file, as in app/totals.py:Totals."
            ) from None
        raise InvalidInputError(f"cannot import {where}:\n{_users_trace(error)}") from None
    if where.endswith(".py") and not (module.__file__ and file.samefile(module.__file__)):
        raise InvalidInputError(f"{where} has the name of another module. Rename the file.")
    return module


def _users_trace(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack[1:] if "importlib" not in frame.filename]
    return "".join(report.format()).rstrip()


def define(cls: type[Application]) -> Definition:
    if not (isinstance(cls, type) and issubclass(cls, Application)):
        raise InvalidInputError(f"{cls!r} is not a subclass of newsreel.consumer.Application.")
    try:
        return _define(cls)
    except InvalidInputError as error:
        raise InvalidInputError(f"{cls.__name__}: {error}") from None


def _define(cls: type[Application]) -> Definition:
    name = cls.name or cls.__name__
    check_application_name(name)
    if not isinstance(getattr(cls, "store", None), Store):
        raise InvalidInputError("it needs a store, as in `store = newsreel.consumer.SQLite()`.")
    arrow = cls.consume_arrow is not Application.consume_arrow
    if arrow == (cls.consume is not Application.consume):
        raise InvalidInputError("define either consume(self, shard, messages) or consume_arrow.")
    for hook in _HOOKS:
        _check_hook(cls, hook)
    _check_spelling(cls)
    parse_selector(cls.sources)
    check_start(cls.start)
    if isinstance(cls.start, Position):
        raise InvalidInputError("start takes no Position. Pass Numbers(position.numbers).")
    parse_selector(cls.dead_letters)
    skips(cls.bad_records, dead_letters=cls.dead_letters)
    check_keyed_mapping(cls.mapping)
    try:
        isinstance(None, cls.dead_letter_errors)
    except TypeError:
        raise InvalidInputError("dead_letter_errors is a tuple of exception classes.") from None
    try:
        outputs = msgspec.convert(cls.outputs, dict[str, int])
    except msgspec.ValidationError:
        raise InvalidInputError('outputs maps tables to partitions, as in {"totals": 4}.') from None
    for table, partitions in outputs.items():
        table_specs(table, None, partitions)
    size = (_MAX_BATCH if arrow else 1024) if cls.batch_size is None else cls.batch_size
    if not (isinstance(size, int) and 1 <= size <= _MAX_BATCH):
        raise InvalidInputError(f"batch_size is from 1 to {_MAX_BATCH}, not {size!r}.")
    durations = (cls.max_txn_duration, cls.min_txn_duration)
    spec = ShardSpec("defaults", (), {}, cls.hot_standbys, *durations)  # type: ignore[arg-type]
    queries = queries_of(cls)
    record = ApplicationRecord(
        f"{cls.__module__}:{cls.__qualname__}",
        cls.sources.strip(),
        type(cls.store).__name__,
        spec.hot_standbys or 0,
        spec.max_txn_duration or 1.0,
        spec.min_txn_duration or 0.0,
        any(query.key for query in queries),
        cls.on_reset is not Application.on_reset,
    )
    return Definition(cls, name, record, arrow, size, queries, _event_time(cls, arrow))


def _event_time(cls: type[Application], arrow: bool) -> EventTime | None:
    # Anything else of that name is the application's own.
    if not isinstance(settings := cls.event_time, EventTime):
        return None
    columns = cls.columns if arrow and cls.columns is not None else ["*"]
    if isinstance(settings.of, str) and settings.of not in columns and "*" not in columns:
        raise InvalidInputError(f"event_time needs the column {settings.of!r}. Add it to columns.")
    return settings


def _check_hook(cls: type[Application], name: str) -> None:
    """A call that cannot work raises TypeError, which would make every message a dead letter."""
    hook = inspect.getattr_static(cls, name)
    if inspect.iscoroutinefunction(hook) or inspect.isgeneratorfunction(hook):
        raise InvalidInputError(
            f"{name} would never run, as it is async or yields. Make it a plain "
            "method: it has a thread of its own, and may block."
        )
    if inspect.isfunction(hook):
        given = list(inspect.signature(getattr(Application, name)).parameters)
        try:
            inspect.signature(hook, follow_wrapped=False).bind(*given)
        except TypeError:
            raise InvalidInputError(f"{name} must take ({', '.join(given)}).") from None


def _check_spelling(cls: type[Application]) -> None:
    """A setting that lacks or gains its last `s` would be ignored without a word."""
    for name in ("sources", "outputs", "hot_standbys", "bad_records", "dead_letters"):
        if hasattr(cls, name[:-1]) and getattr(cls, name) == getattr(Application, name):
            slip = getattr(cls, name[:-1])
            if not callable(slip):
                raise InvalidInputError(f"`{name[:-1]}` is not a setting. Write `{name}`.")

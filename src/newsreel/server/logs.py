"""The log of a server: its events on standard error, as text or as lines of JSON."""

import datetime
import enum
import json
import logging
import sys
import threading
from types import TracebackType

from newsreel.model.text import printable

__all__ = ["LogFormat", "LogLevel", "current_logging", "is_json", "start_logging"]


class LogLevel(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def start_logging(level: LogLevel, format: LogFormat = LogFormat.TEXT) -> None:
    """Send this process's log, its warnings and its uncaught exceptions to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if format is LogFormat.JSON else _TextFormatter())
    # At debug level, libraries log the headers that they send, with tokens and signatures in them.
    others = LogLevel.INFO if level is LogLevel.DEBUG else level
    logging.basicConfig(level=level.name, handlers=[handler], force=True)
    for library in ("botocore", "google", "urllib3", "hpack", "h2", "py4j"):
        logging.getLogger(library).setLevel(others.name)
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda how: _log_uncaught(how.exc_type, how.exc_value, how.exc_traceback)


def current_logging() -> tuple[LogLevel, LogFormat]:
    """What `start_logging` needs, for a child process to log as this one does."""
    level = logging.getLevelName(logging.getLogger().level)
    format = LogFormat.JSON if is_json() else LogFormat.TEXT
    return LogLevel.__members__.get(level, LogLevel.WARNING), format


def is_json() -> bool:
    """Whether a program reads standard error, and would choke on a line that is not JSON."""
    return any(isinstance(one.formatter, _JsonFormatter) for one in logging.getLogger().handlers)


def _log_uncaught(
    kind: type[BaseException], error: BaseException | None, trace: TracebackType | None
) -> None:
    if error is not None and not issubclass(kind, SystemExit):
        logging.getLogger("newsreel").error("Uncaught exception", exc_info=(kind, error, trace))


def _time(record: logging.LogRecord) -> str:
    moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _extras(record: logging.LogRecord) -> dict[str, object]:
    """What the call gave as `extra=`."""
    return {key: value for key, value in vars(record).items() if key not in _STANDARD_ATTRIBUTES}


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = f"{_time(record)} {record.levelname} {record.name}: {record.getMessage()}"
        if record.exc_info:
            text += f"\n{self.formatException(record.exc_info)}"
        # Indented, so that no text inside a message can pass for an event of its own.
        return "\n    ".join(map(printable, text.rstrip("\n").split("\n")))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event: dict[str, object] = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "msg": record.getMessage(),
        }
        if record.exc_info:
            event["error"] = self.formatException(record.exc_info)
        for key, value in _extras(record).items():
            event.setdefault(key, value if isinstance(value, str | int | None) else str(value))
        return json.dumps(event, separators=(",", ":"))

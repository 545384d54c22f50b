"""Finding the broker of a data folder, and starting an embedded one when there is none.

Everything rests on file locks, because the kernel releases them however their holder dies:

broker.lock     exclusive, held by whichever broker owns the folder.
broker.url      exclusive, held while that URL serves. Unlocked, it is a dead broker's leftover.
embedded/alive  exclusive, held by the embedded broker's process. It writes its last error there.
embedded/users  shared, held by each user. The embedded broker waits to take it exclusively,
                then drains, and keeps it until it exits: a late user waits and starts another.
embedded/gate   exclusive, held while a user joins or leaves, so that those happen one at a time.
"""

import contextlib
import fcntl
import json
import logging
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from newsreel.model.errors import (
    DiskError,
    InvalidInputError,
    NewsreelError,
    UnavailableError,
    rebuild_error,
)

DEFAULT_FOLDER = ".newsreel"
BROKER_LOCK = "broker.lock"
BROKER_URL = "broker.url"
IDENTITY_FILE = "identity.json"
USERS = "embedded/users"

# Whoever sets these for `serve` most likely means to reach that broker.
_CLUSTER_VARIABLES = ("NEWSREEL_STORE", "NEWSREEL_ETCD")
_ALIVE = "embedded/alive"
_GATE = "embedded/gate"
_LOG = "embedded/broker.log"
_MAX_LOG_BYTES = 1 << 20
_POLL_SECONDS = 0.01
_SILENT_WAIT_SECONDS = 10.0
_WAIT_SECONDS = 120.0

log = logging.getLogger(__name__)


class Started(NamedTuple):
    """The line that an embedded broker prints: its URL, or the error that stopped it."""

    url: str = ""
    error: str = ""
    message: str = ""


@contextlib.contextmanager
def attach(
    broker: str | None = None,
    data: str | os.PathLike[str] | None = None,
    *,
    create: bool = True,
    tell: Callable[[str], None] = lambda _: None,
) -> Iterator[str]:
    """Yield `broker`, which may be a store's URL, or the URL of one that serves `data` meanwhile.

    With neither, NEWSREEL_BROKER decides, then NEWSREEL_DATA, then ./.newsreel.
    Without `create`, a folder that does not exist reads as an empty one and is not made.
    If a data folder is made, `tell` gets a line that says so.
    """
    if broker is not None and data is not None:
        raise InvalidInputError("both a broker and a data folder are named. Choose one.")
    if broker is None and data is None:
        broker = os.environ.get("NEWSREEL_BROKER") or None
    if broker is not None:
        yield broker
        return
    folder = data_folder(data)
    with contextlib.ExitStack() as stack:
        try:
            if not create and not folder.exists():
                log.warning("there is no data folder at %s yet.%s", folder, _hint_of_parent(data))
                _warn_of_cluster_variables()
                empty = stack.enter_context(tempfile.TemporaryDirectory(prefix="newsreel-"))
                url = stack.enter_context(_embedded(Path(empty)))
            elif served := _standalone_url(folder):
                url = served
            else:
                _warn_of_cluster_variables()
                is_new = not _is_data_folder(folder)
                url = stack.enter_context(_embedded(folder))
                if is_new:
                    tell(f"Made the data folder {folder}.{_hint_of_parent(data)}")
        except OSError as error:
            raise DiskError(
                f"cannot use the data folder {folder}: {error.strerror}. "
                "Name a writable one with --data or NEWSREEL_DATA."
            ) from None
        yield url


def data_folder(data: str | os.PathLike[str] | None) -> Path:
    """The absolute path of `data`, or else of the folder that the environment names."""
    if data is None:
        data = os.environ.get("NEWSREEL_DATA") or DEFAULT_FOLDER
    if not os.fspath(data):
        raise InvalidInputError("the data folder's name is empty. Write . for this folder.")
    return Path(os.path.realpath(os.path.expanduser(data)))


def _is_data_folder(folder: Path) -> bool:
    """Its name does not tell: stores and exports have a .newsreel too."""
    return os.path.isfile(folder / IDENTITY_FILE)


def _hint_of_parent(data: str | os.PathLike[str] | None) -> str:
    """For one who named no folder, and may have gone down from the one that they work in."""
    if data is None and not os.environ.get("NEWSREEL_DATA"):
        for other in (parent / DEFAULT_FOLDER for parent in Path.cwd().parents):
            if _is_data_folder(other):
                return f" To use {other} instead, name it with --data or NEWSREEL_DATA."
    return ""


def _warn_of_cluster_variables() -> None:
    if ignored := [name for name in _CLUSTER_VARIABLES if os.environ.get(name)]:
        log.warning(
            "no broker is named, so this uses an embedded one, which ignores %s. "
            "To reach your cluster, set NEWSREEL_BROKER.",
            " and ".join(ignored),
        )


@contextlib.contextmanager
def announce(folder: Path, url: str) -> Iterator[None]:
    """Tell commands where the broker that owns `folder` serves, until the block ends."""
    draft = folder / f"{BROKER_URL}.new"
    with draft.open("wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(f"{url}\n".encode())
        draft.replace(folder / BROKER_URL)
        try:
            yield
        finally:
            (folder / BROKER_URL).unlink(missing_ok=True)


def _standalone_url(folder: Path) -> str | None:
    """Where `newsreel serve` serves the folder. Finding that needs no right to write."""
    return _serving_url(folder, unless=lambda: _is_held(folder / _ALIVE))


def _serving_url(folder: Path, unless: Callable[[], bool] = lambda: False) -> str | None:
    with contextlib.suppress(FileNotFoundError), (folder / BROKER_URL).open("rb") as file:
        # In this order, `unless` is asked while the broker that wrote this very file is alive.
        if not unless() and not _try_lock(file, fcntl.LOCK_SH):
            return file.read().decode().strip()
    return None


@contextlib.contextmanager
def _embedded(folder: Path) -> Iterator[str]:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    (folder / USERS).parent.mkdir(exist_ok=True)
    owner = os.getpid()
    with (folder / USERS).open("ab") as users:
        with _gate(folder):
            _wait(folder, "its broker to stop", lambda: _try_lock(users, fcntl.LOCK_SH))
            url = _find_or_start(folder)
        try:
            yield url
        finally:
            # A forked copy of this process shares its lock, and must not give it up.
            if os.getpid() == owner:
                _leave(folder, users)


def _leave(folder: Path, users: BinaryIO) -> None:
    try:
        with _gate(folder):
            # Failing both ways means that the broker has already taken the lock.
            last = _try_lock(users, fcntl.LOCK_EX) or not _try_lock(users, fcntl.LOCK_SH)
            fcntl.flock(users, fcntl.LOCK_UN)
            if last:
                _wait(folder, "its broker to stop", lambda: not _is_held(folder / _ALIVE))
                if failure := (folder / _ALIVE).read_text(errors="replace"):
                    log.warning("%s", failure)
    except (OSError, UnavailableError) as error:
        # The user's work is done and acknowledged, so this must not look like its failure.
        log.warning("could not see the embedded broker of %s stop: %s", folder, error)


def _find_or_start(folder: Path) -> str:
    def is_owned() -> bool:
        return _is_held(folder / BROKER_LOCK) or _is_held(folder / _ALIVE)

    while True:
        _wait(folder, "its broker to start", lambda: _serving_url(folder) or not is_owned())
        try:
            return _serving_url(folder) or _start(folder)
        except InvalidInputError:
            # `newsreel serve` may have taken the folder first, and will do as well.
            if not _is_held(folder / BROKER_LOCK):
                raise


def _start(folder: Path) -> str:
    (folder / _LOG).touch(0o600)
    with (folder / _ALIVE).open("ab") as alive, (folder / _LOG).open("ab") as broker_log:
        _wait(folder, "its broker to stop", lambda: _try_lock(alive, fcntl.LOCK_EX))
        alive.truncate(0)
        if broker_log.tell() > _MAX_LOG_BYTES:
            broker_log.truncate(0)
        # -P keeps the user's own modules from shadowing ours. In a session of its own, the
        # broker outlives a Ctrl-C that was meant for one of its users.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "newsreel.server.embedded", folder, str(alive.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=broker_log,
            pass_fds=[alive.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=child.wait, name="newsreel-reaper", daemon=True).start()
    started = _read_greeting(child)
    if started.url:
        return started.url
    if started.error:
        raise rebuild_error(started.error, started.message, {})
    raise NewsreelError(f"the embedded broker did not start. Its log is {folder / _LOG}.")


def _read_greeting(child: "subprocess.Popen[bytes]") -> Started:
    assert child.stdout is not None
    with child.stdout as pipe:
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        line = pipe.readline() if poll.poll(_WAIT_SECONDS * 1000) else b""
    try:
        return Started(**json.loads(line))
    except ValueError:
        return Started()


@contextlib.contextmanager
def _gate(folder: Path) -> Iterator[None]:
    with (folder / _GATE).open("ab") as gate:
        _wait(folder, "another command to let go", lambda: _try_lock(gate, fcntl.LOCK_EX))
        try:
            yield
        finally:
            fcntl.flock(gate, fcntl.LOCK_UN)


def _wait(folder: Path, what: str, is_done: Callable[[], object]) -> None:
    began, told = time.monotonic(), False
    while not is_done():
        waited = time.monotonic() - began
        if waited > _SILENT_WAIT_SECONDS and not told:
            log.warning("the data folder %s is busy: waiting for %s.", folder, what)
            told = True
        if waited > _WAIT_SECONDS:
            raise UnavailableError(
                f"the data folder {folder} is busy: waited {_WAIT_SECONDS:.0f} s for {what}. "
                "Resume or end any suspended newsreel process, then try again."
            )
        time.sleep(_POLL_SECONDS)


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_held(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return not _try_lock(file, fcntl.LOCK_SH)
    return False

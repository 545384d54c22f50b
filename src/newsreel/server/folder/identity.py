"""Whose a data folder is: its lock, and the broker, cluster and store that it remembers."""

import asyncio
import contextlib
import fcntl
import os
import secrets
import subprocess
import time
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from newsreel.client.folder import BROKER_LOCK, IDENTITY_FILE
from newsreel.model import envelope
from newsreel.model.errors import DamagedDataError, InvalidInputError
from newsreel.model.formats import DATA_FOLDER
from newsreel.store.backends.folder import sync_path

KEYSPACE_FILE = "keyspace.db"
_LOCK_TIMEOUT_SECONDS = 1.0


class Identity(msgspec.Struct, frozen=True):
    """`store` is the one last found to be the cluster's; "" stands for the folder's own."""

    folder: str
    broker: str
    uses_etcd: bool
    cluster: str = ""
    store: str | None = None
    layout: int = DATA_FOLDER.version


class _Layout(msgspec.Struct):
    """All that must be understood of a later release's identity."""

    layout: int = 1


@contextlib.asynccontextmanager
async def lock_folder(folder: Path) -> AsyncIterator[None]:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with (folder / BROKER_LOCK).open("ab") as file:
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise InvalidInputError(
                        f"the data folder {folder} is in use by another broker, or by a running "
                        "command's embedded one. Stop that, or choose another folder with --data."
                    ) from None
                await asyncio.sleep(0.02)
        yield


def boot_id() -> str:
    """Differs after a reboot, when writes that were never synced may be gone."""
    if simulated := os.environ.get("_NEWSREEL_BOOT_ID"):
        return simulated
    linux = Path("/proc/sys/kernel/random/boot_id")
    if linux.exists():
        return linux.read_text().strip()
    return subprocess.check_output(["sysctl", "-n", "kern.bootsessionuuid"], text=True).strip()


def default_id(folder_id: str) -> str:
    return f"broker-{folder_id[:6]}"


def load_identity(folder: Path, broker: str | None, uses_etcd: bool, has_spools: bool) -> Identity:
    """Call it before writing anything else, so that a folder which is refused stays as it is."""
    identity = read_identity(folder)
    if identity is None:
        if has_spools:
            # Under a new identity it could not testify to them, and would advise `reset-head`.
            raise DamagedDataError(
                f"the data folder {folder} holds unstored bytes, but no {IDENTITY_FILE} to say "
                "whose they are. Put that file back. To give the bytes up instead, move the "
                "folders spool/ and workers/ out of it."
            )
        token = secrets.token_hex(8)
        return save_identity(folder, Identity(token, broker or default_id(token), uses_etcd))
    if identity.uses_etcd != uses_etcd and identity.cluster:
        remedy = (
            "a broker of an etcd cluster. Start it with that --etcd, or reach the cluster "
            "with --broker"
            if identity.uses_etcd
            else "a cluster of one, with its own keyspace. Give a cluster broker a new --data"
        )
        raise InvalidInputError(f"the data folder {folder} belongs to {remedy}.")
    if broker not in (None, identity.broker) and has_spools:
        raise InvalidInputError(
            f"the data folder {folder} holds unstored bytes of broker {identity.broker!r}. "
            f"Start it with --id {identity.broker}, or give {broker!r} another --data."
        )
    # Layout 2 only adds the write-ahead log and the generation, which 0.1.0 would overlook.
    changed = replace(
        identity, broker=broker or identity.broker, uses_etcd=uses_etcd, layout=DATA_FOLDER.version
    )
    return identity if changed == identity else save_identity(folder, changed)


def read_identity(folder: Path) -> Identity | None:
    path = folder / IDENTITY_FILE
    try:
        data = path.read_bytes()
        DATA_FOLDER.check(envelope.decode(data, _Layout, str(path)).layout, str(folder))
        return envelope.decode(data, Identity, str(path))
    except FileNotFoundError:
        return None
    except DamagedDataError as error:
        raise DamagedDataError(
            f"cannot read {path}: {error.__cause__ or 'it is damaged'}. Mend it, or put back a "
            "copy. Only if the broker stopped cleanly may you delete it instead."
        ) from None


def save_identity(folder: Path, identity: Identity) -> Identity:
    draft = folder / f"{IDENTITY_FILE}.new"
    draft.write_bytes(envelope.encode(identity))
    sync_path(draft)
    draft.replace(folder / IDENTITY_FILE)
    sync_path(folder)
    sync_path(folder.parent)
    return identity

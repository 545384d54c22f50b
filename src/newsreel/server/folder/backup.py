"""Lets a broker go on from an old copy of its data folder, without trusting where journals end."""

import secrets
from pathlib import Path

from msgspec.structs import replace

from newsreel.model.errors import InvalidInputError
from newsreel.server.folder.identity import (
    KEYSPACE_FILE,
    Identity,
    default_id,
    lock_folder,
    read_identity,
    save_identity,
)
from newsreel.server.workers.supervisor import worker_folders, worker_id
from newsreel.store.backends.folder import sync_path


async def accept_backup(data: Path) -> Identity:
    """No epoch then names its broker, so its spools can only fill ranges that are given up."""
    if (identity := read_identity(data)) is None:
        raise InvalidInputError(f"{data} is not a data folder. Name the one that was put back.")
    async with lock_folder(data):
        token = secrets.token_hex(8)
        identity = replace(identity, folder=token)
        if identity.uses_etcd:
            identity = replace(identity, broker=default_id(token))
        else:
            # The store's notes are newer, and `restore` knows which of their heads are certain.
            for suffix in ("-wal", ""):
                if (path := data / f"{KEYSPACE_FILE}{suffix}").exists():
                    path.replace(data / f"{KEYSPACE_FILE}.old{suffix}")
            sync_path(data)
        for number, folder in worker_folders(data).items():
            if worker := read_identity(folder):
                name = worker_id(identity.broker, number)
                save_identity(folder, replace(worker, folder=secrets.token_hex(8), broker=name))
        # Last, so that the folder is still refused if this is cut short.
        return save_identity(data, identity)

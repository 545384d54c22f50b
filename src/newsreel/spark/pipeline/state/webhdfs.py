"""Sharing a folder of the driver with a cluster's executors, which keep a query's state in it.

Spark reaches checkpoints through Hadoop's file systems. WebHDFS is the one among those that come
with it which needs only HTTP, so the driver answers the few calls that checkpoints make.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiohttp import web
from pyspark import SparkContext

from newsreel.client.loop_thread import LoopThread
from newsreel.model.errors import InvalidInputError
from newsreel.spark.jvm.sessions import configure_hadoop
from newsreel.spark.workers.driver import listen
from newsreel.store.base import PARTIAL_PREFIX, PIECE_BYTES, check_path, partial_name

_ROOT = "/webhdfs/v1"
_BLOCK_BYTES = 128 << 20
# Spark prints paths everywhere, so the secret is the name of a header. Hadoop can be told to send
# one with every call, and Spark hides any setting whose value has the word "secret".
SECRET_HEADER = f"X-Newsreel-Secret-{secrets.token_hex(16)}"
_HADOOP_SETTINGS = {
    "dfs.webhdfs.rest-csrf.enabled": "true",
    "dfs.webhdfs.rest-csrf.custom-header": SECRET_HEADER,
    "dfs.webhdfs.rest-csrf.methods-to-ignore": "TRACE",
}
# Hadoop asks these of the server as a whole, so they come without the run's path.
_ABOUT_THE_SERVER = {
    "GETHOMEDIRECTORY": {"Path": "/"},
    "GETSERVERDEFAULTS": {
        "FsServerDefaults": {
            "blockSize": _BLOCK_BYTES,
            "bytesPerChecksum": 512,
            "checksumType": 2,
            "defaultStoragePolicyId": 0,
            "encryptDataTransfer": False,
            "fileBufferSize": 4096,
            "keyProviderUri": "",
            "replication": 1,
            "trashInterval": 0,
            "writePacketSize": 65536,
        }
    },
}
# Hadoop raises these again on its side, and Spark tells them apart.
_JAVA_ERRORS: dict[type[Exception], tuple[int, str]] = {
    FileNotFoundError: (404, "java.io.FileNotFoundException"),
    FileExistsError: (403, "org.apache.hadoop.fs.FileAlreadyExistsException"),
}


def admit(context: SparkContext) -> None:
    """Let this Spark's driver and executors into the folders that this process shares."""
    configure_hadoop(context, _HADOOP_SETTINGS)


@contextlib.contextmanager
def shared(folder: Path, bind: str, host: str) -> Iterator[str]:
    """Serve `folder` on the address `bind`. Yields its URL at `host`.

    Its path is new each time, so the tasks of an earlier run cannot write here.
    """
    files = _Files(folder)
    with (
        listen(bind) as listener,
        contextlib.closing(LoopThread()) as thread,
    ):
        port = listener.getsockname()[1]
        runner = thread.run(_serve(files, listener))
        try:
            host = f"[{host.strip('[]')}]" if ":" in host else host
            yield f"webhdfs://{host}:{port}/{files.run}"
        finally:
            thread.run(runner.cleanup())


async def _serve(files: "_Files", listener: socket.socket) -> web.AppRunner:
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", files.handle)
    application.on_response_prepare.append(_without_content_type)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    return runner


async def _without_content_type(_: web.Request, response: web.StreamResponse) -> None:
    # Hadoop would parse it with a class that the jars of Spark do not have.
    response.headers.popall("Content-Type", None)


class _Files:
    def __init__(self, folder: Path) -> None:
        self.run = secrets.token_hex(8)
        self._folder = folder

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        operation = request.query.get("op", "").upper()
        if operation in _ABOUT_THE_SERVER:
            return web.json_response(_ABOUT_THE_SERVER[operation])
        try:
            if not any(map(_is_the_secret, request.raw_headers)):
                raise PermissionError("only the Spark of this run may use its checkpoint")
            path = self._path(request.path.removeprefix(_ROOT))
            if operation not in ("CREATE", "OPEN"):
                return web.json_response(self._answer(operation, path, request))
            if "data" not in request.query:
                # The protocol's first step, which would name the machine that has the bytes.
                if operation == "OPEN":
                    path.stat()  # Spark must learn of a missing file as it opens it, not later.
                return web.Response(status=307, headers={"Location": f"{request.url}&data=true"})
            if operation == "OPEN":
                return await _open(path, request)
            # Not beside its file: Spark stops tidying a folder of state that has such a name in
            # it, and a driver that is killed leaves this behind.
            return await _create(path, self._folder / partial_name(), request)
        except (OSError, ValueError) as error:
            status, name = _JAVA_ERRORS.get(type(error), (403, "java.io.IOException"))
            fault = {"exception": name.rpartition(".")[2], "javaClassName": name}
            message = getattr(error, "strerror", None) or str(error)
            body = {"RemoteException": {**fault, "message": message}}
            return web.json_response(body, status=status)

    def _path(self, given: str) -> Path:
        run, _, inside = given.strip("/").partition("/")
        if run != self.run:
            raise PermissionError("this is not the checkpoint of the run that is going on")
        return self._folder / check_path(inside) if inside else self._folder

    def _answer(self, operation: str, path: Path, request: web.BaseRequest) -> Any:
        match operation:
            case "GETFILESTATUS" | "GETFILELINKSTATUS":
                return {"FileStatus": _status(path, "")}
            case "LISTSTATUS":
                return {"FileStatuses": {"FileStatus": _listing(path)}}
            case "MKDIRS":
                path.mkdir(parents=True, exist_ok=True)
                return {"boolean": True}
            case "DELETE":
                return {"boolean": _delete(path, request.query.get("recursive") == "true")}
            case "RENAME":
                target = self._path(request.query.get("destination", ""))
                # All calls run on one thread, so nothing comes between the look and the move.
                if "OVERWRITE" not in request.query.get("renameoptions", "") and target.exists():
                    raise FileExistsError(f"{target.name} exists")
                _move(path, target)
                return {"boolean": True}
        raise InvalidInputError(f"a checkpoint's folder does not take {operation!r}")


def _is_the_secret(header: tuple[bytes, bytes]) -> bool:
    return secrets.compare_digest(header[0].lower(), SECRET_HEADER.lower().encode())


async def _create(path: Path, partial: Path, request: web.BaseRequest) -> web.Response:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("xb") as file:
            async for piece in request.content.iter_any():
                file.write(piece)
        if request.query.get("overwrite") != "true" and path.exists():
            raise FileExistsError(f"{path.name} exists")
        _move(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    return web.Response(status=201)


async def _open(path: Path, request: web.BaseRequest) -> web.StreamResponse:
    with path.open("rb") as file:
        offset = file.seek(int(request.query.get("offset", 0)))
        response = web.StreamResponse()
        response.content_length = max(0, os.fstat(file.fileno()).st_size - offset)
        # Hadoop hangs up on a file whose rest it does not need.
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while piece := await asyncio.to_thread(file.read, PIECE_BYTES):
                await response.write(piece)
    return response


def _move(source: Path, target: Path) -> None:
    # A local run keeps a checksum beside each file, and would hold the new bytes to the old one.
    target.with_name(f".{target.name}.crc").unlink(missing_ok=True)
    source.replace(target)


def _status(path: Path, suffix: str) -> dict[str, Any]:
    found = path.stat()
    is_folder = stat.S_ISDIR(found.st_mode)
    return {
        "pathSuffix": suffix,
        "type": "DIRECTORY" if is_folder else "FILE",
        "length": 0 if is_folder else found.st_size,
        "modificationTime": found.st_mtime_ns // 1_000_000,
        "accessTime": 0,
        "blockSize": _BLOCK_BYTES,
        "replication": 1,
        "permission": "700",
        "owner": "spark",
        "group": "spark",
    }


def _listing(path: Path) -> list[dict[str, Any]]:
    if not path.is_dir():
        return [_status(path, "")]
    entries = (entry for entry in path.iterdir() if not entry.name.startswith(PARTIAL_PREFIX))
    return [_status(entry, entry.name) for entry in sorted(entries)]


def _delete(path: Path, recursive: bool) -> bool:
    if not path.exists():
        return False
    if not path.is_dir():
        path.unlink()
    elif recursive:
        shutil.rmtree(path)
    else:
        path.rmdir()
    return True

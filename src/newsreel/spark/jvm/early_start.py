"""Runs the process that plans a stream, but answers the JVM before it imports PySpark.

The JVM gives that process ten seconds to connect, which no setting changes. PySpark connects only
after its imports, and on a busy machine those take longer. This file is run as a script, so that
it loads nothing of newsreel either.
"""

import os
import runpy
import socket
import struct
import sys
from typing import Any


def _connect() -> tuple[Any, socket.socket]:
    """As PySpark's `local_connect_and_auth`."""
    host = "::1" if os.environ.get("SPARK_PREFER_IPV6", "").lower() == "true" else "127.0.0.1"
    connection = socket.create_connection((host, int(os.environ["PYTHON_WORKER_FACTORY_PORT"])))
    secret = os.environ["PYTHON_WORKER_FACTORY_SECRET"].encode()
    connection.sendall(struct.pack("!i", len(secret)) + secret)
    file = connection.makefile("rwb", int(os.environ.get("SPARK_BUFFER_SIZE", 65536)))
    [length] = struct.unpack("!i", file.read(4))
    if file.read(length) != b"ok":
        sys.exit("Spark refused the secret that it gave this process.")
    return file, connection


def _run(module: str) -> None:
    connected = _connect()
    from pyspark import util, worker_util

    # Spark 4.1 calls the first, and later releases the second.
    callers: list[Any] = [util, worker_util]
    usual = util.local_connect_and_auth

    def install(connect: object) -> None:
        for each in callers:
            each.local_connect_and_auth = connect

    def hand_over(*_: object) -> tuple[Any, socket.socket]:
        install(usual)
        return connected

    install(hand_over)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run(sys.argv.pop(1))

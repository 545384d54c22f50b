"""Passes connections on to a local port as the user nobody, if it has the right to become that.

It prints its own port, and ends with its input.
"""

import asyncio
import contextlib
import encodings.idna  # noqa: F401 - That user may not be able to read Python's files.
import os
import sys

NOBODY = 65534


async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)


async def main(port):
    async def relay(reader, writer):
        far = await asyncio.open_connection("127.0.0.1", port, local_addr=("127.0.0.2", 0))
        await asyncio.gather(copy(reader, far[1]), copy(far[0], writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    await asyncio.to_thread(int)
    if os.geteuid() == 0:
        os.setuid(NOBODY)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))

"""How a client within a broker's process reaches that broker."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass

from newsreel.wire.auth.credentials import Credentials


@dataclass(frozen=True, kw_only=True)
class Inside(Credentials):
    """Reaches its own broker past the port, and so needs no TLS there and takes up no place."""

    url: str
    native: Callable[[], asyncio.Protocol] | None
    tls: Credentials
    current: Callable[[], str]

    @property
    def _renews(self) -> bool:
        return True

    def bearer(self) -> str:
        return self.current()

    async def _dial(self, url: str, protocol: asyncio.Protocol) -> None:
        if url != self.url or self.native is None:
            await self.tls._dial(url, protocol)
            return
        loop = asyncio.get_running_loop()
        near, far = socket.socketpair()
        await loop.connect_accepted_socket(self.native, far)
        await loop.connect_accepted_socket(lambda: protocol, near)

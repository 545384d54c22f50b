"""A call of a service, whether it came as gRPC or as JSON."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from newsreel.model.errors import InvalidInputError

T = TypeVar("T")

MAX_MESSAGE_BYTES = 4 << 20

_QUICK_BYTES = 16 << 10
# One, since each thread that runs Python takes a share of the GIL from the loop.
_CONVERTER = concurrent.futures.ThreadPoolExecutor(1, "convert")


class Call(Protocol):
    authorization: str | None

    async def receive(self) -> Any:
        """The next request; None after the last."""

    async def send(self, response: Any) -> None: ...

    def is_news(self, fact: Hashable) -> bool:
        """False if an earlier call that is known to be this caller's has asked about it."""


class Service(NamedTuple):
    """`descriptor` is that of a service in our .proto files, and `methods` go by its names."""

    descriptor: Any
    methods: Mapping[str, Callable[[Call], Awaitable[None]]]


async def converted(size: int, convert: Callable[..., T], *arguments: Any) -> T:
    """Work that goes through a message of `size` bytes: off the loop, unless that is small."""
    if size <= _QUICK_BYTES:
        return convert(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_CONVERTER, convert, *arguments)


async def first_request(call: Call) -> Any:
    request = await call.receive()
    if request is None:
        raise InvalidInputError("the call ended before its request. Send one.")
    return request

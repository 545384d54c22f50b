"""The calls that ask groups' coordinators about them, and change them."""

import asyncio
from collections.abc import Mapping

from newsreel.client.journals import JournalClient, source_of
from newsreel.client.router import Router
from newsreel.model.coordination import log_for, logs_of
from newsreel.model.errors import InvalidInputError
from newsreel.model.groups import KIND, Outline, Progress, check_group_name, no_group
from newsreel.wire import messages as wire


def brokers_of(client: JournalClient) -> Router:
    router = source_of(client)
    if not isinstance(router, Router):
        raise InvalidInputError(
            f"groups need brokers, and {client.url} is a store that is read without them. Connect "
            "to the brokers, or subscribe with no group and keep its position()."
        )
    return router


async def outlines(client: JournalClient) -> list[Outline]:
    """Of all groups, in order of name."""
    router = brokers_of(client)

    async def of(number: int, log: str) -> list[Outline]:
        found: list[Outline] = []
        more = True
        while more:
            call = wire.ListGroups(0, number, found[-1].name if found else "")
            page, more = await router.call(call, tuple[list[Outline], bool], log)
            found += page
        return found

    lists = await asyncio.gather(*(of(*pair) for pair in enumerate(logs_of(KIND))))
    return sorted((one for some in lists for one in some), key=lambda one: one.name)


async def outline(client: JournalClient, group: str) -> Outline:
    log = _log_of(group)
    call = wire.ListGroups(0, logs_of(KIND).index(log), "", group)
    page, _ = await brokers_of(client).call(call, tuple[list[Outline], bool], log)
    if not page:
        raise no_group(group)
    return page[0]


async def rewind(client: JournalClient, group: str, places: Mapping[str, Progress]) -> None:
    router = brokers_of(client)
    call = wire.RewindGroup(0, group, router.env.token_hex(16), dict(places))
    await router.call(call, type(None), _log_of(group))


async def delete(client: JournalClient, group: str) -> None:
    # A repeat of the call finds no group, so only this look can say that there was none.
    await outline(client, group)
    await brokers_of(client).call(wire.DeleteGroup(0, group), type(None), _log_of(group))


def _log_of(group: str) -> str:
    check_group_name(group)
    return log_for(KIND, group)

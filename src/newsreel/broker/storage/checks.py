"""What is wrong with a store, as seen from this broker."""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable

from newsreel.broker.catalog.journals import Catalog
from newsreel.broker.context import Context
from newsreel.broker.scheduling import in_turns
from newsreel.broker.storage.calls import Work
from newsreel.model.errors import NewsreelError
from newsreel.model.names import check_clean_path
from newsreel.model.selector import Selector
from newsreel.model.spec import Flags
from newsreel.store.health import check_health
from newsreel.store.urls import open_store

_HEALTH_SECONDS = 5.0


async def check_stores(context: Context, catalog: Catalog, selector: Selector) -> dict[str, str]:
    """What is wrong with each store of these journals, as seen from here; "" if nothing."""
    writers: dict[str, list[str]] = {}
    async for name in in_turns(list(context.specs)):
        if (spec := context.spec(name)) and selector.selects(spec):
            for place, url in enumerate(context.resolve(spec.fragment.stores)):
                names = writers.setdefault(url, [])
                if place == 0 and spec.flags != Flags.O_RDONLY:
                    names.append(spec.name)

    async def check(url: str, names: list[str]) -> str:
        cause = await diagnose(context, url, write=bool(names))
        for further in catalog.store_checks:
            cause = cause or await _cause(url, further(url, names))
        return cause

    causes = await asyncio.gather(*itertools.starmap(check, writers.items()))
    return dict(zip(writers, causes, strict=True))


async def diagnose(
    context: Context, url: str, *, write: bool = True, delete_under: str | None = None
) -> str:
    """The cause, or "". With `delete_under`, it also writes and deletes a file in that folder."""
    if delete_under:
        check_clean_path("the folder to delete in", delete_under.removesuffix("/"))

    def check() -> None:
        check_health(url, write=write)
        if delete_under is not None:
            folder = delete_under and delete_under.removesuffix("/") + "/"
            path = f"{folder}.newsreel-delete-check-{secrets.token_hex(8)}"
            store = open_store(url)
            store.put(path, [b"This file may be deleted.\n"])
            store.delete(path)

    return await _cause(url, context.in_store(Work.CHECK, [url], check))


async def _cause(url: str, check: Awaitable[None]) -> str:
    try:
        async with asyncio.timeout(_HEALTH_SECONDS):
            await check
    except TimeoutError:
        return f"store {url} did not answer within {_HEALTH_SECONDS:g} s."
    except NewsreelError as error:
        return str(error)
    return ""

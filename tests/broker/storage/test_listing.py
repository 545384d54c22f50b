"""Listings of a journal's stores, which callers share."""

import asyncio
from types import SimpleNamespace

import pytest

from newsreel.broker.storage.listing import BrokerListing
from newsreel.model.environment import SYSTEM
from newsreel.model.errors import StoreError
from newsreel.model.fragment import Fragment
from newsreel.store.index import FragmentIndex


@pytest.fixture
def asked():
    """A future for each listing that begins, which the test completes."""
    return asyncio.Queue()


@pytest.fixture
def listing(asked):
    async def in_store(*_):
        answer = asyncio.get_running_loop().create_future()
        asked.put_nowait(answer)
        return FragmentIndex([Fragment("rides", 0, await answer)])

    epochs = SimpleNamespace(revision=lambda _: 1)
    context = SimpleNamespace(env=SYSTEM, in_store=in_store, epochs=epochs, stores=lambda _: ())
    context.is_mounted = lambda _: False
    return BrokerListing(context, "rides")


async def test_a_listing_outlasts_a_caller_who_gives_up_and_serves_the_retry(listing, asked):
    impatient = asyncio.create_task(listing.refresh(300))
    answer = await asked.get()
    impatient.cancel()
    await asyncio.wait([impatient])
    retry = asyncio.create_task(listing.refresh(300))
    await asyncio.sleep(0)
    answer.set_result(5)
    await retry
    assert (listing.index.end, asked.qsize()) == (5, 0)


@pytest.mark.parametrize("fails", [False, True])
async def test_callers_who_want_news_share_one_listing_that_began_after_them(listing, asked, fails):
    early = asyncio.create_task(listing.refresh())
    answer = await asked.get()
    late = asyncio.gather(listing.refresh(), listing.refresh())
    await asyncio.sleep(0)
    if fails:
        answer.set_exception(StoreError("down"))
    else:
        answer.set_result(5)
    (await asked.get()).set_result(9)
    await late
    assert (listing.index.end, asked.qsize()) == (9, 0)
    assert isinstance(early.exception(), StoreError) == fails

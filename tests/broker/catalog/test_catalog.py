import asyncio

import pytest

from newsreel.model import errors
from newsreel.model.spec import Change, FragmentSpec, JournalSpec
from tests.support.journals import make_journal, read_all, stored_bytes


async def outcomes(client, *changes, **options):
    return [applied.outcome for applied in await client.apply(*changes, **options)]


async def test_applying_twice_is_harmless_and_revisions_are_checked(client):
    first, second = JournalSpec("catalog/twice"), JournalSpec("catalog/twice", sync=False)
    assert await outcomes(client, first, dry_run=True) == ["created"]
    [created] = await client.apply(first)
    assert created.outcome == "created"
    assert await outcomes(client, first) == ["unchanged"]
    with pytest.raises(errors.ConflictError, match=f"is at revision {created.revision}"):
        await client.apply(Change(first.name, second, 0))
    assert await outcomes(client, Change(first.name, second, created.revision)) == ["updated"]
    assert (await client.journal(first.name)).spec == second


async def test_one_bad_change_stops_them_all(client):
    await client.apply(JournalSpec("catalog/typed", schema={"id": "bigint"}))
    with pytest.raises(errors.InvalidSpecError, match="catalog/typed"):
        await client.apply(
            JournalSpec("catalog/innocent"), JournalSpec("catalog/typed", schema={"id": "date"})
        )
    assert await client.journals("name=catalog/innocent") == []


@pytest.mark.parametrize(("first", "second"), [("n1/b", "n1/b/c"), ("n2/b/c/d", "n2/b")])
async def test_a_journal_inside_another_is_refused_even_after_a_deletion(client, first, second):
    await client.apply(JournalSpec(first), JournalSpec(first + "-beside"))
    await client.append(first, b"x")
    with pytest.raises(errors.InvalidSpecError, match="one inside the other"):
        await client.apply(JournalSpec(second))
    await client.delete(first)
    with pytest.raises(errors.InvalidSpecError, match="one inside the other"):
        await client.apply(JournalSpec(second))


async def test_an_unknown_store_is_refused(client):
    with pytest.raises(errors.InvalidSpecError, match=r"fragment\.stores"):
        await client.apply(JournalSpec("catalog/ftp", fragment=FragmentSpec(stores=["ftp://h/p/"])))


async def test_large_catalogs_are_applied_and_listed_in_pieces(own_client):
    labels = {"padding": "x" * 1000}
    specs = [JournalSpec(f"many/{number:04}", labels=labels) for number in range(2500)]
    await own_client.apply(*specs)
    assert [journal.spec for journal in await own_client.journals("prefix=many/")] == specs


async def test_a_suspended_journal_holds_no_broker_until_an_append(client):
    async def route():
        return (await client.journal(name)).route

    name = await make_journal(client)
    await client.append(name, b"a", set_registers={"kept": "yes"})
    assert not await client.suspend(name)
    assert await client.suspend(name, force=True)
    async with asyncio.timeout(30):
        while await route():
            pass
    assert await read_all(client, name) == b"a"
    assert (await client.journal(name)).suspended
    assert (await client.append(name, b"b", check_registers={"kept": "yes"})).begin == 1
    assert await route()
    assert (await client.head(name)).registers == {"kept": "yes"}


async def test_a_store_that_holds_history_cannot_be_dropped(client, tmp_path):
    name = await make_journal(client)
    await client.append(name, b"old ")
    await client.flush(name)
    [old] = (await client.journal(name)).stores
    with pytest.raises(errors.InvalidSpecError, match="Keep it in the list"):
        await client.apply(JournalSpec(name, fragment=FragmentSpec(stores=[tmp_path.as_uri()])))
    await client.apply(JournalSpec(name, fragment=FragmentSpec(stores=[tmp_path.as_uri(), old])))
    await client.append(name, b"new")
    await client.flush(name)
    assert stored_bytes(tmp_path, name) == b"new"
    assert await read_all(client, name) == b"old new"

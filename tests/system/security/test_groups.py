import time

import pytest

import newsreel
from newsreel.client import groups
from newsreel.client.blocking import inner
from newsreel.client.journals import source_of
from newsreel.model.coordination import log_for
from newsreel.model.groups import KIND, Heartbeat, Interest, Progress, Standing
from newsreel.model.selector import parse_selector
from newsreel.wire.auth.tokens import CLIENT, Claims, Keys
from newsreel.wire.messages import GroupHeartbeat


def test_a_narrow_token_neither_sees_nor_moves_other_tables_progress(
    secured, secrets, mine, theirs
):
    def connect(*claims):
        return newsreel.connect(
            secured.url, credentials=secrets.credentials(secrets.token(*claims))
        )

    with connect() as admin, connect("all", f"table={mine}") as narrow:
        for name in (mine, theirs):
            admin.create_table(name)
            with admin.publisher(f"table={name}") as publisher:
                publisher.publish({"id": 1})
        own, other = admin.table(mine).journals[0], admin.journal(f"{theirs}/part=000")
        running = admin.subscribe(f"table={theirs}", group=mine)
        next(running), running.commit()
        before = admin.group(mine)
        assert narrow.groups() == []
        with pytest.raises(newsreel.GroupNotFoundError):
            narrow.delete_group(mine)

        assert len(list(narrow.subscribe("table", group=mine, follow=False))) == 1
        (seen,) = narrow.groups()
        assert (seen.members, [one.journal for one in seen.partitions]) == ([], [own])
        assert narrow.rewind_group(mine, to="beginning") == {own: 0}
        places = {other.name: Progress(0, other.table.id)}
        with pytest.raises(newsreel.JournalNotFoundError):
            inner(narrow).call(groups.rewind, mine, places)
        interest = Interest(1, "", {other.name: other.table.id})
        beat = Heartbeat(member="m", lease=1, interest=interest, starts=places, watch=True)
        call, log = GroupHeartbeat(0, mine, beat), log_for(KIND, mine)
        answer = inner(narrow).call(lambda client: source_of(client).call(call, Standing, log))
        assert answer == Standing(version=1)
        narrow.delete_group(mine)
        assert admin.group(mine) == before

        assert len(list(narrow.subscribe("table", group=theirs, follow=False))) == 1
        with connect("list,read", f"table={theirs}") as rival:
            assert list(rival.subscribe("table", group=theirs, follow=False, start="head")) == []
        assert [one.journal for one in admin.group(theirs).partitions] == sorted([own, other.name])

    token = Keys(secrets.key).sign(
        Claims(CLIENT, parse_selector("table=else"), time.time() + 600, reads=(f"{theirs}/",))
    )
    for reader in (
        connect("list,read"),
        newsreel.connect(secured.url, credentials=secrets.credentials(token)),
    ):
        with reader:
            assert reader.group(mine).lag_records == 0
            with pytest.raises(newsreel.ForbiddenError):
                reader.rewind_group(mine, to="beginning")
            with pytest.raises(newsreel.ForbiddenError):
                reader.delete_group(mine)

    with connect("list,append") as writer, pytest.raises(newsreel.ForbiddenError):
        writer.groups()

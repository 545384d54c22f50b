"""Goes on with the pipeline that each release ran. See tests/system/releases."""

import pytest

import newsreel
from newsreel.spark.jvm.release import is_older_than
from tests.system.releases import archive
from tests.system.releases.contents import TRIPS, totals, trip


@pytest.mark.parametrize("release", archive.releases())
def test_a_pipeline_resumes_from_its_state_and_handles_only_new_input(release, command, tmp_path):
    folder = archive.unpack(release, tmp_path / "moved here")
    new = TRIPS[-1] + 1
    long_trips = [*TRIPS[1:], new]
    with newsreel.connect(data=folder / "data") as client:
        with client.publisher("table=trips") as publisher, publisher.transaction():
            publisher.publish(trip(new))

        words = ("run", folder / "project/pipeline.yaml", "--broker", client.url)
        if is_older_than("4.3"):
            assert "Spark 4.3 wrote this checkpoint" in command(*words, fails=True).err
            return
        report = command(*words).out
        counts = [line.split() for line in report.splitlines()[1:]]
        assert counts == [["long_trips", "1", "1"], ["by_city", "1", "1"]]

        shown = command("tables", "show", "by_city", "--broker", client.url).out
        assert "Rows:      1 in, 1 out\n" in shown

        def rows(table):
            return [message.value for message in client.subscribe(f"table={table}", follow=False)]

        assert rows("long_trips") == [trip(id) for id in long_trips]
        assert {row["city"]: row["total"] for row in rows("by_city")} == totals(long_trips)
        assert len(rows("by_city")) == 3

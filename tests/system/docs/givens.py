"""What a page's examples take for granted, up to `yield`, and then what they must have left.

Guides start with nothing, and check their own results.
"""

import contextlib
import gzip
import zipfile

import fastavro

from newsreel.testing import Secrets

RIDES = "station,minutes,price\nharbour,12,3\npark,75,0\nharbour,90,8\n"
FLIGHTS = "carrier,origin,dep_delay,time_hour\nAA,JFK,75,2013-01-01T10:00:00Z\n"

_GIVENS = {}


def givens_of(page, reader):
    return _GIVENS[page](reader) if page in _GIVENS else contextlib.nullcontext()


def _for(page):
    def register(function):
        _GIVENS[page] = contextlib.contextmanager(function)

    return register


def _rides(reader, flags=""):
    reader.save("rides.csv", RIDES)
    reader.shell(f"newsreel ingest rides.csv --table rides {flags}")


def _flights(reader):
    with zipfile.ZipFile(reader.folder / "flights.csv.zip", "w") as archive:
        archive.writestr("flights.csv", FLIGHTS)


def _serve(reader):
    """Commands are also quicker with one, as they start none of their own."""
    reader.shell("newsreel serve 2> given.log &")
    reader.shell("curl -s --fail localhost:8080/debug/ready")


@_for("README.md")
def _(reader):
    yield
    reader.python("""if True:
        from newsreel.testing import Runner
        from totals import Totals

        with Runner(Totals) as app:
            app.publish("table=rides", [{"station": "zoo"}] * 2)
            print(*app.read(lambda shard: shard.db["zoo"]).values())  # 2
    """)


@_for("docs/reference/consumers.md")
def _(reader):
    _serve(reader)
    _rides(reader, "--key station --partitions 3")
    yield
    # As the page says, the default shards that ran meanwhile must go in the same file.
    reader.shell("printf '  - {id: rides/part-%s, delete: true}\\n' 000 001 002 >> shards.yaml")
    reader.shell("newsreel shards apply -f shards.yaml --dry-run", "...north...south...")
    reader.python(
        "import visits, newsreel.testing\n"
        "with newsreel.testing.Runner(visits.Visits) as app:\n"
        "    app.publish('table=clicks', [{'user': 'ann', 'at': at} for at in (5, 1, 1900)])\n"
        "    assert app.output('table=visits') == [{'user': 'ann', 'clicks': 2}]\n"
    )


@_for("docs/reference/consumer-stores.md")
def _(reader):
    yield
    reader.shell("pytest -q -p newsreel.testing test_shared_dict.py", "... passed ...")


@_for("docs/reference/framings.md")
def _(reader):
    _serve(reader)
    reader.save("trips.csv", RIDES)
    reader.shell("newsreel ingest trips.csv --table trips --framing avro")
    reader.python("import newsreel; client = newsreel.connect(); client.flush('trips/part=000')")
    yield
    with (reader.folder / "trips.avro").open("rb") as file:
        assert [row["minutes"] for row in fastavro.reader(file)] == [12, 75, 90]
    reader.shell("newsreel journals apply -f rides.yaml")
    reader.python("""if True:
        client.apply(newsreel.JournalSpec("fixed", labels={"content-type": Fixed.content_type}))
        with client.publisher("name=fixed") as publisher, publisher.transaction():
            publisher.publish({"id": 7})
        print([each.value for each in client.subscribe("name=fixed", follow=False)])  # [{'id': 7}]
    """)


@_for("docs/guides/messages.md")
def _(reader):
    _serve(reader)
    yield


@_for("docs/reference/http.md")
def _(reader):
    """Its web page is tried in tests/gateway/http/test_browser.py."""
    _serve(reader)
    yield


@_for("docs/reference/ingest.md")
def _(reader):
    _serve(reader)
    _flights(reader)
    reader.save("exports/one.jsonl", '{"id": 1}\n')
    reader.save("logs/2024/two.jsonl.gz", gzip.compress(b'{"id": 2}\n'))
    reader.save("events.jsonl", '{"id": 3}\n')
    reader.save("sales.csv", "day,zip\n01/02/2024,1234\n")
    yield
    reader.shell("newsreel journals read -l table=events", '{"id":1} {"id":2} {"id":3}')
    reader.shell("newsreel journals read -l table=sales", '{"day":"2024-02-01","zip":"1234"}')


@_for("docs/reference/journals.md")
def _(reader):
    _serve(reader)
    reader.shell("echo 'name: notes/today' | newsreel journals apply")
    reader.save("world.txt", "world\n")
    yield
    reader.shell("newsreel journals apply -f rides.yaml", "...rides/part=001...")
    reader.python("import sys; print({'pyarrow', 'numpy', 'pyspark'} & set(sys.modules))  # set()")


@_for("docs/reference/gazette.md")
def _(reader):
    _serve(reader)
    _rides(reader)
    yield


@_for("docs/reference/lake.md")
def _(reader):
    _rides(reader)
    reader.save("late.csv", FLIGHTS)
    reader.shell("newsreel ingest late.csv --table late")
    # A copy, since a cluster is restored only from a store that no other uses.
    reader.shell('cp -r .newsreel/store lake; STORE="file://$PWD/lake/"')
    yield
    reader.shell("newsreel journals read -l table=rides --data new | wc -l", "3")
    reader.shell("newsreel journals read -l table=rides --data elsewhere | wc -l", "3")
    reader.shell("ls exports/late/origin_part=JFK", "time_hour_month=2013-01")
    reader.shell("cat rides.sql", "CREATE ...rides...")
    reader.shell("newsreel journals apply -f home.yaml --data empty", "...created...")


@_for("docs/reference/pipelines.md")
def _(reader):
    _serve(reader)
    _rides(reader)
    _flights(reader)
    reader.save("airlines.csv", "carrier,name\nAA,American\n")
    reader.save("clicks.csv", "click_id,user,time\n1,ada,2024-01-31T12:00:00Z\n")
    reader.save("orders.csv", "user,total,placed\nada,5,2024-01-31T12:30:00Z\n")
    reader.shell("for name in clicks orders; do newsreel ingest $name.csv --table $name; done")
    yield
    for file, table, row in [
        ("pipeline", "late_by_airline", '{"name":"American","flights":1}'),
        ("clicks", "sales", '{"click_id":1,"total":5}'),
        ("rides", "long_rides", '...{"station":"park","minutes":75,"price":0}...'),
    ]:
        reader.shell(f"newsreel run {file}.yaml")
        reader.shell(f"newsreel journals read -l table={table}", row)


@_for("docs/reference/security.md")
def _(reader):
    Secrets(reader.folder).auth_keys_file.unlink()
    reader.save("rides.csv", RIDES)
    reader.python("""if True:
        import os, pathlib, newsreel

        os.environ["NEWSREEL_TLS_CA_FILE"] = "ca.pem"
        url = "https://localhost:8080"
        fetch_token = lambda: pathlib.Path("rides.token").read_text().strip()
    """)
    yield
    reader.shell("newsreel keys list keys -o json", '{"id":"...","signs":true,"admits_all":false}')
    reader.shell('! newsreel keys list keys | grep "$old"')


@_for("docs/reference/spark.md")
def _(reader):
    _serve(reader)
    _rides(reader)
    reader.save("report.sql", "SELECT max(minutes) AS longest FROM rides")
    yield
    reader.shell("cat report.csv", "longest 90")
    reader.python("""if True:
        counting.processAllAvailable()
        print([spark.table(name).count() for name in ("long_rides", "copy", "counts")])  # [2, 3, 2]
    """)


@_for("docs/reference/stores.md")
def _(reader):
    yield
    reader.shell("newsreel journals apply -f rides.yaml")
    reader.shell("echo '{}' | newsreel journals append rides/part=000")
    reader.shell("zcat .newsreel/store/rides/part=000/date=*/hour=*/*.gz", "{}")


@_for("docs/reference/testing.md")
def _(reader):
    yield
    reader.shell("pytest -q test_failover.py", "...1 passed...")

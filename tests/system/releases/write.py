"""Writes what contents.py describes. The package's command runs it, with the clock set back."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import psycopg
from psycopg import sql

import newsreel
from newsreel.export import export
from newsreel.testing import BrokerProcess, ConsumerProcess, PostgresServer, Runner, wait_until
from tests.system.releases import applications, contents
from tests.system.releases.contents import FIRST, SECOND, UNSTORED, trip

_LOGS = "prefix=recovery/"
# RocksDB writes the host's name into its files, and asks the kernel for it.
_ON_OUR_HOST = ("unshare", "-r", "--uts", "sh", "-c", 'hostname example && exec "$@"', "sh")
_BOOT = {"_NEWSREEL_BOOT_ID": "a boot of long ago"}

_DIE_IN_A_TRANSACTION = """
import os, sys, newsreel
publisher = newsreel.connect(sys.argv[1]).publisher("table=trips")
with publisher.transaction():
    publisher.publish({"id": -2, "city": "Oslo"})
    publisher.flush()
    os._exit(0)
"""
_COLUMNS = """
SELECT attname || ' ' || format_type(atttypid, atttypmod) || CASE WHEN attnotnull
    THEN ' NOT NULL' ELSE '' END
FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0 ORDER BY attnum"""
_CONSTRAINTS = """
SELECT 'CONSTRAINT ' || conname || ' ' || pg_get_constraintdef(oid)
FROM pg_constraint WHERE conrelid = %s::regclass AND contype != 'n' ORDER BY conname"""


def write(folder):
    shutil.copytree(Path(__file__).parent / "project", folder / "project")
    _write_keys(folder)
    with BrokerProcess(folder / "data", env=_BOOT) as broker:
        with newsreel.connect(broker.url) as client:
            _write_journals(client)
            _ingest(client)
            _publish_and_consume(client, folder)
            _save_position(client, folder)
            _consume_into_postgres(client, folder)
            export(client, "trips", folder / "export", partition_by=["city"])
            _command("run", folder / "project/pipeline.yaml", f"--broker={broker.url}")
        assert broker.terminate() == 0, broker.output()
        with newsreel.connect(broker.start().url) as client:
            for name in ("killed/synced", "killed/unsynced"):
                client.append(name, UNSTORED, set_registers=contents.REGISTERS)
    broker.log.unlink()


def _command(*arguments, input=""):
    command = [sys.executable, "-m", "newsreel", *map(str, arguments)]
    done = subprocess.run(command, input=input.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def _write_keys(folder):
    keys = folder / "keys"
    keys.write_text(f"# The first key signs.\n{contents.KEY}\n")
    token = _command("tokens", "create", f"--auth-keys-file={keys}", "--table=trips")
    (folder / "token").write_text(token)


def _write_journals(client):
    dated = newsreel.FragmentSpec(
        path_postfix_template='year={{ .Spool.FirstAppendTime.Format "2006" }}'
    )
    specs = [
        *(
            newsreel.JournalSpec(
                f"codecs/{codec}", fragment=newsreel.FragmentSpec(compression_codec=codec)
            )
            for codec in contents.CODECS
        ),
        newsreel.JournalSpec("killed/synced"),
        newsreel.JournalSpec("killed/unsynced", sync=False),
        newsreel.JournalSpec("kept/dated", labels={"city": ["oslo", "bergen"]}, fragment=dated),
        *(newsreel.JournalSpec(f"kept/{name}") for name in ("pruned", "suspended", "deleted")),
    ]
    client.apply(*specs)
    for spec in specs:
        for data in (FIRST, SECOND):
            registers = None if spec.name.startswith("killed/") else contents.REGISTERS
            client.append(spec.name, data, set_registers=registers)
            client.flush(spec.name)
    client.prune("kept/pruned", end=len(FIRST))
    client.suspend("kept/suspended")
    client.delete("kept/deleted")


def _ingest(client):
    # From standard input, since a ledger records where each file was.
    for framing in contents.FRAMINGS:
        _command(
            *("ingest", "-", f"--table=sales_{framing}", f"--framing={framing}"),
            *("--key=item", "--partitions=2", "--type=price=decimal(8,2)"),
            f"--broker={client.url}",
            input=contents.SALES_CSV,
        )


def _publish_and_consume(client, folder):
    schema = {"id": "bigint", "city": "string"}
    client.apply(newsreel.JournalSpec("trips/part=000", labels={"table": "trips"}, schema=schema))
    with contextlib.ExitStack() as stack:
        publisher = stack.enter_context(client.publisher("table=trips"))
        publisher.publish(trip(1))
        with publisher.transaction():
            for id in (2, 3, 4):
                publisher.publish(trip(id))
        with contextlib.suppress(InterruptedError), publisher.transaction():
            publisher.publish(trip(-1))
            publisher.flush()
            raise InterruptedError
        subprocess.run([sys.executable, "-c", _DIE_IN_A_TRANSACTION, client.url], check=True)
        processes = [
            stack.enter_context(
                ConsumerProcess(
                    f"{applications.__name__}:{application.__name__}",
                    folder.parent / application.name,
                    broker=client.url,
                    prefix=_ON_OUR_HOST,
                )
            )
            for application in applications.EMBEDDED
        ]
        for id in contents.TRIPS[4:]:
            with publisher.transaction():
                publisher.publish(trip(id))
            for process in processes:
                process.query("/state", after="head")
            # Only whole files are pruned.
            for log in client.journals(_LOGS) if id % 5 == 0 else ():
                client.flush(log.name)
        wait_until(
            lambda: all(log.first for log in client.journals(_LOGS)),
            what="the recovery logs to be pruned",
        )
        assert [process.terminate() for process in processes] == [0] * len(processes)


def _save_position(client, folder):
    with client.subscribe("table=trips") as subscription:
        while next(subscription).value["id"] != contents.POSITION_AFTER:
            pass
        (folder / "position.json").write_text(subscription.position().to_json())


def _consume_into_postgres(client, folder):
    with PostgresServer() as server:
        with Runner(applications.in_postgres(server.dsn), client.url) as runner:
            runner.catch_up()
        with psycopg.connect(server.dsn) as database:
            statements = [*_dump(database, "newsreel_checkpoints"), *_dump(database, "totals")]
    (folder / "postgres.sql").write_text("".join(f"{one};\n" for one in statements))


def _dump(database, table):
    parts = [
        part for query in (_COLUMNS, _CONSTRAINTS) for [part] in database.execute(query, [table])
    ]
    yield f"CREATE TABLE {table} ({', '.join(parts)})"
    for row in database.execute(f"SELECT * FROM {table}"):
        values = sql.SQL(", ").join(map(sql.Literal, row)).as_string(database)
        yield f"INSERT INTO {table} VALUES ({values})"


if __name__ == "__main__":
    write(Path(sys.argv[1]))

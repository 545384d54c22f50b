"""All that a standalone cluster logs, shows and saves, searched for every secret that it used."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from newsreel.client.blocking import BlockingJournalClient
from newsreel.programs.tools import cache_folder
from newsreel.testing import BrokerProcess
from newsreel.testing.security import Secrets
from tests.harness.spark_cluster.servers import HOST, Master, Worker, environment
from tests.spark.support import ids, lines, make_table, read_table, store
from tests.support.journals import append_unchecked
from tests.support.s3_server import S3Server

# How every token begins, and what every signed URL has.
MARKS = [b"eyJhbGciOi", b"X-Amz-Signature"]


def spellings(secret):
    """Also as the JVM prints an array of bytes, which is what pickled code is to it."""
    signed = [str(byte - 256 * (byte > 127)) for byte in secret]
    texts = [secret.hex(), secret.hex().upper(), ", ".join(signed), ",".join(signed)]
    return [secret, *(text.encode() for text in texts)]


@pytest.mark.long
@pytest.mark.timeout(900)
def test_no_secret_shows_in_logs_pages_events_errors_or_checkpoints(tmp_path):
    secrets, shown = Secrets(tmp_path / "secrets"), tmp_path / "shown"
    shown.mkdir()
    with (
        S3Server(tmp_path / "s3") as s3,
        BrokerProcess(
            tmp_path / "data", args=["--store", s3.new_url()], env=s3.environment, secrets=secrets
        ) as broker,
        BlockingJournalClient(broker.url, credentials=secrets.credentials()) as client,
        Master(shown / "master") as master,
        Worker(shown / "worker", master, HOST),
        pytest.MonkeyPatch.context() as patch,
    ):
        for table, last in (("rides", lines([3, 4])), ("broken", b"{\n")):
            [journal] = make_table(client, table)
            store(client, journal, lines([1, 2]))
            append_unchecked(client, journal, last)
        variables = s3.environment | {
            "NEWSREEL_BROKER": broker.url,
            "NEWSREEL_AUTH_KEYS": secrets.key,
            "NEWSREEL_TLS_CA_FILE": str(secrets.ca_file),
        }
        for variable, value in variables.items():
            patch.setenv(variable, value)
        job = [sys.executable, Path(__file__).with_name("secrets_job.py"), master.url, shown]
        with (shown / "output").open("wb") as output:
            env = os.environ | environment(tmp_path / "driver") | variables
            driver = subprocess.Popen(
                [*job, tmp_path / "used"], env=env, stdout=output, stderr=output
            )
            try:
                assert driver.wait() == 0, (shown / "output").read_text()[-4000:]
            finally:
                driver.kill()
        assert ids(read_table(client, "copy")) == [1, 1, 2, 2, 3, 3, 4, 4]
        assert ids(read_table(client, "sums")) == [4, 6]

    [log] = (cache_folder() / "logs").glob(f"spark-*-{driver.pid}.log")
    assert log.stat().st_mode & 0o077 == 0
    # An executor's scratch folder holds what it was sent, and its home is Spark's own files.
    paths = [p for p in shown.rglob("*") if p.is_file() and not {"scratch", "home"} & {*p.parts}]
    texts = {path: path.read_bytes() for path in (*paths, log)}
    log.unlink()
    assert b"webhdfs://127.0.0.1:" in texts[log]
    assert b"rest-csrf.custom-header" in texts[shown / "ui-environment"]
    assert b"BadRecordError" in texts[shown / "error"]
    assert any(b"SparkListenerSQLExecutionStart" in text for text in texts.values())
    assert any(path.name == "stderr" and b"Finished task" in texts[path] for path in texts)

    header, *tickets = json.loads((tmp_path / "used").read_text())
    used = [*MARKS, secrets.key.encode(), header.encode(), *map(bytes.fromhex, tickets)]
    wanted = [spelling for secret in used for spelling in spellings(secret)]
    assert not [(str(path), one) for path in texts for one in wanted if one in texts[path]]

import json
import re
import urllib.parse

import pytest

import newsreel
from newsreel import FragmentSpec, JournalSpec
from newsreel.gateway.metrics.scrape import MAX_SERIES, Scrape
from newsreel.model.errors import StoreError
from newsreel.programs.tools import find_program
from newsreel.store.backends import metered
from newsreel.store.urls import open_store
from newsreel.testing import BrokerProcess, wait_until
from newsreel.testing.ports import free_port
from newsreel.testing.process import ServerProcess, answers_ok
from tests.support.site import JSON_LINES, RIDE, ROOT, Metrics, get, newsreel_command
from tests.system.api.metrics import metric_line
from tests.system.api.surface import SNAPSHOT

ALERTS = ROOT / "deploy/prometheus/alerts.yaml"
MANUAL = ROOT / "docs/reference/metrics.md"
METRIC_NAME = re.compile(r"\b(?:gazette|newsreel|process)_[a-z_]+")


def of_all_brokers(site):
    return [site.metrics(broker.url) for broker in site.cluster.brokers]


def measured_lag(site):
    """None while the machine is too slow for that, or the failing shard is trying again."""
    [lag] = [one for one in of_all_brokers(site) if one.values("newsreel_lag_known")]
    failed = lag.values("newsreel_shards", application="Counts", state="failed")
    return lag if lag.values("newsreel_lag_known") == failed == [1] else None


def test_counters_follow_appends_reads_and_uploads(site):
    def totals():
        scrapes = of_all_brokers(site)
        names = ("newsreel_appended_bytes", "gazette_spool_commit_bytes", "newsreel_read_bytes")
        names += ("newsreel_fragments_stored",)
        counts = [*(f"{name}_total" for name in names), "newsreel_commit_duration_seconds_count"]
        return [sum(one.total(name) for one in scrapes) for name in counts]

    name = "counted/bytes"
    site.client.apply(JournalSpec(name))
    before = totals()
    site.client.append(name, bytes(1_000_000))
    assert sum(len(chunk.data) for chunk in site.client.read(name, end=700_000)) == 700_000
    site.client.flush(name)
    # The site's failing shard goes on trying, which moves a few bytes too.
    appended, committed, read, stored, timed = (
        now - was for now, was in zip(totals(), before, strict=True)
    )
    assert [round(size, -5) for size in (appended, committed, read)] == [1e6, 3e6, 7e5]
    assert stored >= 1
    assert timed >= 1
    heads = [one.values("gazette_write_head", journal=name) for one in of_all_brokers(site)]
    assert sorted(heads) == [[], [], [1_000_000]]


def test_one_broker_reports_lag_and_the_consumer_its_shards(site):
    lag = wait_until(lambda: measured_lag(site), timeout=120)
    assert lag.values("newsreel_allocator_leader") == [1]
    assert lag.values("newsreel_pipeline_lag_bytes", table="late") == [10]
    assert lag.values("newsreel_pipeline_lag_records", table="late") == [1]
    assert max(lag.values("newsreel_shard_lag_seconds")) > 0
    stuck = site.client.head(site.client.journals("table=odd")[0].name).offset
    assert max(lag.values("newsreel_shard_lag_bytes")) >= stuck > 0

    def read_all_rides():
        consumer = site.metrics(site.consumer.url)
        heads = consumer.values("gazette_shard_read_head", journal="rides/part=000")
        failed = consumer.total("gazette_shard_up", status="FAILED")
        return consumer if (heads, failed) == ([400 * len(RIDE)], 1) else None

    consumer = wait_until(read_all_rides)
    assert consumer.total("gazette_shard_read_messages_total") == 300
    assert consumer.values("gazette_allocator_items") == [3]


def test_lag_is_not_called_known_while_a_shard_s_source_is_gone(tmp_path):
    with BrokerProcess(tmp_path / "broker") as broker, newsreel.connect(broker.url) as client:

        def known():
            return Metrics(get(f"{broker.url}/debug/metrics")[1]).values("newsreel_lag_known")

        client.apply(JournalSpec("gone/soon", labels=JSON_LINES))
        apply = ("shards", "apply", "--app=Orphan", f"--broker={broker.url}")
        newsreel_command(*apply, input=b"{id: one, sources: [gone/soon]}", check=True)
        wait_until(lambda: known() == [1], timeout=120)
        client.delete("gone/soon")
        assert known() == [0]


def test_metrics_need_a_token_that_lists_everything(site):
    tokens = ("", site.secrets.token("list", "table=rides"), site.secrets.token("read"))
    for url in (site.url, site.consumer.url):
        assert [site.get("/debug/metrics", one, url=url)[0] for one in tokens] == [401, 403, 403]


def test_rules_and_manual_name_only_real_metrics_and_the_manual_names_all(site):
    scrapes = [wait_until(lambda: measured_lag(site), timeout=120), site.metrics(site.consumer.url)]
    families = [family for one in scrapes for family in one.families]
    exported = {one.name + "_total" * (one.type == "counter") for one in families}
    alerts, manual = ALERTS.read_text(), MANUAL.read_text()
    assert set(METRIC_NAME.findall(alerts + manual)) - exported == set()
    assert {
        name for name in exported if f"`{name}" not in manual and "process_" not in name
    } == set()
    assert set(re.findall(r"alert: (\w+)", alerts)) == set(
        re.findall(r"`(Newsreel[A-Z]\w+)`", manual)
    )


def test_what_servers_export_is_in_the_snapshot_with_its_labels(site):
    scrapes = [wait_until(lambda: measured_lag(site), timeout=120), site.metrics(site.consumer.url)]
    exported = {
        metric_line(one.name + "_total" * (one.type == "counter"), one.type, labels)
        for scrape in scrapes
        for one in scrape.families
        for labels in (sample.labels.keys() - {"le"} for sample in one.samples)
        if not one.name.startswith("process_")
    }
    assert "metric gazette_shard_up{shard,status} gauge" in exported
    assert exported - set(SNAPSHOT.read_text().splitlines()) == set()


class Prometheus(ServerProcess):
    def __init__(self, folder, config):
        super().__init__(folder / "prometheus.log")
        self.address = f"127.0.0.1:{free_port()}"
        self.folder = folder
        (folder / "config.yaml").write_text(json.dumps(config))

    def _command(self):
        return [
            str(find_program("prometheus", "prometheus")),
            f"--config.file={self.folder}/config.yaml",
            f"--storage.tsdb.path={self.folder}/data",
            f"--web.listen-address={self.address}",
        ]

    def is_ready(self):
        return answers_ok(f"http://{self.address}/-/ready")

    def ask(self, path):
        return json.loads(get(f"http://{self.address}/api/v1/{path}")[1])["data"]


@pytest.mark.long
def test_prometheus_scrapes_a_secured_cluster_and_raises_just_the_right_alerts(site, tmp_path):
    (tmp_path / "token").write_text(site.secrets.token("list"))
    urls = [*(broker.url for broker in site.cluster.brokers), site.consumer.url]
    job = {
        "job_name": "newsreel",
        "metrics_path": "/debug/metrics",
        "scheme": "https",
        "tls_config": {"ca_file": str(site.secrets.ca_file)},
        "authorization": {"credentials_file": str(tmp_path / "token")},
        "static_configs": [{"targets": [urllib.parse.urlsplit(url).netloc for url in urls]}],
    }
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "500ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [job],
    }
    # These tell of the machine that runs the test.
    ignored = {"NewsreelDiskFilling", "NewsreelSaturated"}

    with Prometheus(tmp_path, config) as prometheus:

        def settled():
            alerts = {one["labels"]["alertname"] for one in prometheus.ask("alerts")["alerts"]}
            up = [one["health"] for one in prometheus.ask("targets")["activeTargets"]]
            return (up, alerts - ignored) == (
                ["up"] * 4,
                {"NewsreelShardsStopped", "NewsreelPipelineFailed"},
            )

        wait_until(settled, timeout=120)
        rules = [rule for group in prometheus.ask("rules")["groups"] for rule in group["rules"]]
        assert [rule["name"] for rule in rules if rule["health"] == "err"] == []


@pytest.mark.long
def test_a_failing_store_and_a_stalled_replica_show(site, tmp_path):
    def primary_of(name):
        return site.cluster.broker(site.client.journal(name).route[0])

    name, store = "troubled/journal", tmp_path / "store"
    site.client.apply(JournalSpec(name, fragment=FragmentSpec(stores=[store.as_uri()])))
    site.client.append(name, b"unstored")
    store.mkdir(exist_ok=True)
    (store / "troubled").write_text("a file where the journal's folder should be")
    with pytest.raises(StoreError):
        site.client.flush(name)
    metrics = site.metrics(primary_of(name).url)
    assert metrics.values("newsreel_failing_journals", reason="upload") == [1]
    failed = {"store": f"{store.as_uri()}/", "operation": "put", "status": "error"}
    assert metrics.total("gazette_store_operation_total", **failed) > 0
    wait_until(lambda: site.data("journal", name=name)["row"]["state"] == "failing")
    (store / "troubled").unlink()
    site.client.flush(name)

    primary = primary_of(name)
    follower = next(one for one in site.cluster.brokers if one is not primary)

    def stall_shows():
        """First as a wait, and once the primary has given the replica up, as a stalled journal."""
        now = site.metrics(primary.url)
        waited = now.total("newsreel_commit_wait_seconds")
        return waited > 0.2 or now.total("newsreel_stalled_journals")

    wait_until(lambda: not stall_shows())
    follower.pause()
    try:
        pending = site.client.submit(name, b"stalled")
        wait_until(stall_shows, timeout=60)
    finally:
        follower.resume()
    pending.result()
    wait_until(lambda: not stall_shows())


def test_a_metric_s_series_are_bounded_and_its_labels_escaped():
    scrape = Scrape()
    scrape.gauge("many", "Many.", {f"{number:05}": 1 for number in range(MAX_SERIES + 7)}, "name")
    scrape.gauge("odd", "Odd.", {'a"\\\nforged 1': 1}, "name")
    metrics = Metrics(scrape.render().decode())
    assert metrics.total("many") == MAX_SERIES
    assert metrics.values("newsreel_metrics_dropped_series") == [7]
    assert metrics.values("odd", name='a"\\\nforged 1') == [1]


def test_stores_beyond_the_limit_are_counted_together(tmp_path):
    for number in range(metered.MAX_STORES + 1):
        open_store(tmp_path / str(number)).put("file", [b"four"])
    stores = {store for store, _, _ in metered.usage()}
    assert len(stores) == metered.MAX_STORES + 1
    assert metered.usage()[metered.OTHER_STORES, "put", "success"].bytes >= 4

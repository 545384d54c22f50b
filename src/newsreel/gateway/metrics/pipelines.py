"""The status of each table that a pipeline computes, as metrics."""

from collections.abc import Sequence

from newsreel.gateway.metrics.scrape import Scrape, Values, known
from newsreel.tables.pipeline_status import PipelineStatus, Totals


def pipeline_metrics(scrape: Scrape, statuses: Sequence[PipelineStatus]) -> None:
    gauges: dict[str, tuple[str, Values]] = {
        "newsreel_pipeline_lag_bytes": (
            "Bytes of its sources that a pipeline's table has yet to take in.",
            {one.table: one.lag_bytes for one in statuses},
        ),
        "newsreel_pipeline_lag_records": (
            "The committed records among them.",
            known({one.table: one.lag_records for one in statuses}),
        ),
        "newsreel_pipeline_lag_seconds": (
            "The age of the oldest of those.",
            known({one.table: one.lag_seconds for one in statuses}),
        ),
        "newsreel_pipeline_commit_timestamp_seconds": (
            "When its last batch was committed.",
            {one.table: one.committed_at for one in statuses if one.committed_at},
        ),
        "newsreel_pipeline_watermark_timestamp_seconds": (
            "The watermark of its last batch.",
            {one.table: one.watermark for one in statuses if one.watermark},
        ),
        "newsreel_pipeline_running": (
            "1 while a run computes it.",
            {one.table: one.state == "running" for one in statuses},
        ),
        "newsreel_pipeline_failed": (
            "1 if its last run ended with an error.",
            {one.table: one.state == "failed" for one in statuses},
        ),
        "newsreel_pipeline_silent": (
            "1 if its last run was killed, or cannot reach the brokers.",
            {one.table: one.state == "silent" for one in statuses},
        ),
    }
    for name, (help, values) in gauges.items():
        scrape.gauge(name, help, values, "table")
    _totals(scrape, {one.table: one.totals for one in statuses})


def _totals(scrape: Scrape, totals: dict[str, Totals]) -> None:
    counters = {
        "newsreel_pipeline_batches_total": ("Batches committed.", "batches"),
        "newsreel_pipeline_rows_in_total": ("Rows that they read.", "rows_in"),
        "newsreel_pipeline_rows_out_total": ("Rows that they wrote.", "rows_out"),
        "newsreel_pipeline_late_rows_total": ("Rows behind the watermark.", "late"),
        "newsreel_pipeline_future_rows_total": ("Rows too far ahead of the clock.", "future"),
        "newsreel_pipeline_bad_rows_total": ("Rows set aside for any other reason.", "bad"),
    }
    for name, (help, field) in counters.items():
        scrape.counter(name, help, {t: getattr(one, field) for t, one in totals.items()}, "table")
    scrape.counter(
        "newsreel_pipeline_broken_rows_total",
        "Rows that broke an expectation.",
        {(t, name): rows for t, one in totals.items() for name, rows in one.broken.items()},
        *("table", "expectation"),
    )

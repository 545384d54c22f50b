"""One scrape's samples, and the page that serves them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from aiohttp import hdrs, web

from newsreel.gateway.doors import Doorman
from newsreel.gateway.http.replies import INERT
from newsreel.gateway.http.server import Handler
from newsreel.model.errors import ForbiddenError
from newsreel.model.histogram import Histogram
from newsreel.wire.auth.tokens import Capability

if TYPE_CHECKING:
    from prometheus_client import Metric

PATH = "/debug/metrics"
# Of one metric. Journals and shards come in any number, and each series costs Prometheus memory.
MAX_SERIES = 2000

# One value, or one for each value of the label, or for each tuple of values of the labels.
Values = float | Histogram | Mapping[Any, float] | Mapping[Any, Histogram]


class Scrape:
    """Takes values on the event loop, where state holds still. Any thread may then render them."""

    def __init__(self) -> None:
        self._families: list[tuple[str, str, str, tuple[str, ...], list[tuple[Any, Any]]]] = []
        self._dropped = 0

    def gauge(self, name: str, help: str, values: Values, *labels: str) -> None:
        self._add("gauge", name, help, values, labels)

    def counter(self, name: str, help: str, values: Values, *labels: str) -> None:
        self._add("counter", name, help, values, labels)

    def histogram(self, name: str, help: str, values: Values, *labels: str) -> None:
        self._add("histogram", name, help, values, labels)

    def render(self) -> bytes:
        # Imported by the first scrape, so that a server which nobody watches starts sooner.
        from prometheus_client import generate_latest

        self.gauge(
            "newsreel_metrics_dropped_series",
            f"Series left out of this page, since a metric has at most {MAX_SERIES}.",
            self._dropped,
        )
        return generate_latest(self)

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import PROCESS_COLLECTOR, core

        yield from PROCESS_COLLECTOR.collect()
        kinds: dict[str, Any] = {
            "gauge": core.GaugeMetricFamily,
            "counter": core.CounterMetricFamily,
            "histogram": core.HistogramMetricFamily,
        }
        for kind, name, help, labels, series in self._families:
            family = kinds[kind](name, help, labels=labels)
            for key, value in series:
                family.add_metric([key] if isinstance(key, str) else key, *value)
            yield family

    def _add(
        self, kind: str, name: str, help: str, values: Values, labels: tuple[str, ...]
    ) -> None:
        keyed: Mapping[Any, Any] = values if isinstance(values, Mapping) else {(): values}
        # In order, so that the same series are kept from one scrape to the next.
        series = [(key, _frozen(keyed[key])) for key in sorted(keyed)[:MAX_SERIES]]
        self._dropped += len(keyed) - len(series)
        self._families.append((kind, name, help, labels, series))


def _frozen(value: float | Histogram) -> tuple[Any, ...]:
    if not isinstance(value, Histogram):
        return (value,)
    bounds = [*map(str, value.bounds), "+Inf"]
    return list(zip(bounds, itertools.accumulate(value.counts), strict=True)), value.total


def metrics_page(doorman: Doorman, gather: Callable[[Scrape], Awaitable[None]]) -> Handler:
    one_at_a_time = asyncio.Lock()

    async def page(request: web.BaseRequest) -> web.StreamResponse:
        async with doorman.admit(
            request.headers.get(hdrs.AUTHORIZATION), Capability.LIST
        ) as claims:
            if not claims.unrestricted:
                raise ForbiddenError(
                    "metrics name every journal, so they need a token with no selector."
                )
            async with one_at_a_time:
                scrape = Scrape()
                await gather(scrape)
                body = await asyncio.to_thread(scrape.render)
        content_type = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=body, headers={**INERT, **content_type})

    return page


def known(values: Mapping[Any, float | None]) -> Values:
    return {key: value for key, value in values.items() if value is not None}

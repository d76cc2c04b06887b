"""Those of our runtime's metrics that can be seen from outside an engine, by the same names."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specrelease_api.control import Report
from specrelease_api.engines.driver import Drafts
from specrelease_api.ladder import LADDER
from specrelease_runtime.agent.replies import Reply
from specrelease_runtime.server.serving import LONG_BUCKETS, OUTCOMES, SHORT_BUCKETS


class Metrics(Collector):
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._state: tuple[Report, Drafts] | None = None

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                f"specrelease_{name}_seconds", text, buckets=buckets, registry=registry
            )

        self._requests = Counter(
            "specrelease_requests",
            "Completion requests that ended.",
            ["outcome"],
            registry=registry,
        )
        for outcome in OUTCOMES:
            self._requests.labels(outcome)
        self._tokens = Counter("specrelease_output_tokens", "Tokens committed.", registry=registry)
        self._first = histogram("time_to_first_token", "From arrival to first token.", LONG_BUCKETS)
        self._duration = histogram("request_duration", "From arrival to last token.", LONG_BUCKETS)
        self._per_token = histogram(
            "time_per_output_token", "A request's mean time for each token.", SHORT_BUCKETS
        )
        registry.register(self)

    def observe(self, reply: Reply) -> None:
        self._requests.labels(reply.outcome).inc()
        self._tokens.inc(reply.tokens)
        if reply.first_token:
            self._first.observe(reply.first_token - reply.arrived)
        if reply.outcome == "completed":
            self._duration.observe(reply.ended - reply.arrived)
        if decoding := reply.decoding:
            self._per_token.observe(decoding[1] / decoding[0])

    def text(self, report: Report, drafts: Drafts) -> bytes:
        self._state = report, drafts
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        if self._state is None:
            return
        report, (proposed, accepted) = self._state
        info = GaugeMetricFamily(
            "specrelease_runtime_info", "What this pod runs.", labels=["release_id", "hardware"]
        )
        info.add_metric([report.release_id, report.hardware or ""], 1)
        rungs = GaugeMetricFamily("specrelease_rung", "1 for the pod's rung.", labels=["rung"])
        for rung in LADDER[:-1]:
            rungs.add_metric([rung], rung is report.rung)
        drafts = CounterMetricFamily(
            "specrelease_draft_tokens", "Drafts verified.", labels=["result"]
        )
        drafts.add_metric(["accepted"], accepted)
        drafts.add_metric(["rejected"], max(proposed - accepted, 0))
        yield from (info, rungs, drafts)
        yield GaugeMetricFamily(
            "specrelease_open_streams", "Requests being answered.", value=report.open_streams
        )

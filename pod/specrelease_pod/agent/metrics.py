"""The built-in engine's metrics that can be seen from outside an engine, by the same names."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from specrelease_api.adapters import LOADED_LATER, NO_ADAPTER
from specrelease_api.control import Report
from specrelease_api.engines.driver import Drafts
from specrelease_api.latency import Latency
from specrelease_pod.agent.replies import Reply
from specrelease_pod.serving.families import family, report_metrics
from specrelease_pod.serving.request_metrics import RequestMetrics


class AgentMetrics(Collector):
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._state: tuple[Report, Drafts] | None = None
        self.requests = RequestMetrics(registry)
        self._tokens = Counter("specrelease_output_tokens", "Output tokens.", registry=registry)
        registry.register(self)

    def observe(self, reply: Reply) -> None:
        self.requests.count(reply.ending)
        self._tokens.inc(reply.tokens)
        if (wait := reply.wait) is not None:
            self.requests.time(Latency.FIRST_TOKEN, wait)
        if reply.served:
            self.requests.time(Latency.DURATION, reply.ended - reply.arrived)
        if decoding := reply.decoding:
            self.requests.time(Latency.PER_TOKEN, decoding[1] / decoding[0])

    def text(self, report: Report, drafts: Drafts) -> bytes:
        self._state = report, drafts
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        if self._state is None:
            return
        report, (proposed, accepted) = self._state
        yield from report_metrics(report)
        drafts = {"accepted": accepted, "rejected": max(proposed - accepted, 0)}
        yield family(
            CounterMetricFamily,
            "draft_tokens",
            "Draft tokens that the target verified.",
            "result",
            drafts,
        )
        if report.adapters:
            yield _by_adapter(report)


def _by_adapter(report: Report) -> Metric:
    metric = CounterMetricFamily(
        "specrelease_adapter_draft_tokens",
        f"Draft tokens verified for each LoRA adapter: a sealed name, {NO_ADAPTER} for the target "
        f"alone, or {LOADED_LATER} for all others. Only where vLLM is switched live.",
        labels=["adapter", "result"],
    )
    for it in report.adapters:
        metric.add_metric([it.name, "accepted"], it.accepted)
        metric.add_metric([it.name, "rejected"], it.drafted - it.accepted)
    return metric

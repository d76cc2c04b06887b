"""The metrics of what clients get, which are the same on every engine."""

from collections.abc import Mapping
from itertools import chain

from prometheus_client import CollectorRegistry, Counter, Histogram

from specrelease_api.latency import Latency
from specrelease_api.outcomes import LABELS, Ending

_MEANINGS = {
    Latency.FIRST_TOKEN: "From arrival to first token, for each request that got one.",
    Latency.PER_TOKEN: "A served request's mean time for each token after its first.",
    Latency.DURATION: "From arrival to last token, for each request that was served.",
}


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._ended = Counter(
            "specrelease_requests",
            "Completion requests that ended: completed (served), refused (a 4xx), shed (a 429), "
            "failed (a 5xx or a broken stream) or cancelled (the client left first).",
            ["outcome"],
            registry=registry,
        )
        # A series that starts at 0 has a rate from its first event on.
        for label in chain(*LABELS.values()):
            self._ended.labels(label)
        self.unauthorized = Counter(
            "specrelease_unauthorized_requests",
            "Requests to any route that got 401, for a missing or a wrong API key.",
            ["key"],
            registry=registry,
        )
        for label in ("missing", "wrong"):
            self.unauthorized.labels(label)
        self._histograms = {
            it: Histogram(it.histogram, text, buckets=it.buckets, registry=registry)
            for it, text in _MEANINGS.items()
        }
        self._judged = Counter(
            "specrelease_slo_requests",
            "The samples of the three latency histograms, within or over each limit of the "
            "release's SLO. The limit is in seconds.",
            ["latency", "limit", "result"],
            registry=registry,
        )
        self._limits: Mapping[Latency, float] = {}

    def limit(self, limits: Mapping[Latency, float]) -> None:
        """No set of buckets has a bound at every limit, so the release's own are counted too."""
        for result in ("within", "over"):
            for latency, seconds in self._limits.items() - limits.items():
                self._judged.remove(latency, seconds, result)
            for latency, seconds in limits.items():
                self._judged.labels(latency, seconds, result)
        self._limits = limits

    def count(self, ending: Ending) -> None:
        self._ended.labels(ending.label).inc()

    def time(self, latency: Latency, seconds: float) -> None:
        self._histograms[latency].observe(seconds)
        if limit := self._limits.get(latency):
            self._judged.labels(latency, limit, "over" if seconds > limit else "within").inc()

"""The Prometheus metrics. Every label takes its values from a fixed set."""

from collections.abc import Iterator
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specrelease_api.latency import SHORT_BUCKETS
from specrelease_pod.control.state import PodState
from specrelease_pod.serving.families import PREFIX, family, report_metrics
from specrelease_pod.serving.request_metrics import RequestMetrics
from specrelease_runtime.engine.ledger import CacheState
from specrelease_runtime.engine.round import Round, Stages
from specrelease_runtime.link import Census, Status
from specrelease_runtime.remote.metrics import placement_metrics
from specrelease_runtime.server.control_metrics import (
    LOWERING,
    controller_metrics,
    trigger_metrics,
)

_PASSING_STATES = (CacheState.ALIGNED, CacheState.FINISHED)
_MOST_UNCOUNTED = 64


class Metrics(Collector):
    def __init__(self, state: PodState) -> None:
        self.registry = CollectorRegistry()
        self.graph_rows = 0
        self._state = state
        self._census = Census()
        self._uncounted: list[Round] = []
        self.registry.register(self)  # First, so that its rounds are counted before they are read.
        counter = self._counter
        self.requests = RequestMetrics(self.registry)
        self.uncertified = counter(
            "uncertified_requests",
            "Requests held at K=0 by a feature missing from verifier.samplerFeatures.",
        )
        self.prompt_tokens = counter("prompt_tokens", "Tokens in admitted prompts.")
        self._tokens = counter("output_tokens", "Output tokens.")
        self._timely = counter(
            "timely_tokens",
            "Output tokens of requests that were within the triggers' maxTpotSeconds.",
        )
        self._proposer_rows = counter("proposer_rows", "Positions that the proposer read.")
        self._stages = counter(
            "stage_seconds",
            "The time of rounds, by the part of the round. A GPU's work shows under accept.",
            stage=Stages._fields,
        )
        self._rows = counter("target_rows", "Positions that the target read, drafts included.")
        self._drafts = counter(
            "draft_tokens",
            "Draft tokens that the target verified.",
            result=("accepted", "rejected"),
        )
        self._drafts_by_depth = counter(
            "eligible_drafts",
            "Draft tokens by their place in the proposal, up to its first rejected one.",
            depth=("1",),
            result=("accepted", "rejected"),
        )
        self._shadow = counter(
            "shadow_proposals",
            "Proposals of the shadow stage, by whether they equal the target's token.",
            result=("match", "miss"),
        )
        self._rounds = counter("rounds", "Rounds published, by the K chosen.", depth=("0",))
        self._round_seconds = Histogram(
            f"{PREFIX}_round_duration_seconds",
            "The time of one round.",
            buckets=SHORT_BUCKETS,
            registry=self.registry,
        )
        self._launches = counter(
            "launches",
            "The target's passes: graph if a CUDA graph holds that many rows, or else eager.",
            launch=("graph", "eager"),
        )
        self._failed_rounds = counter("failed_rounds", "Rounds that were not published.")
        self._discarded = counter(
            "discarded_results", "Results of rounds that came late or twice, and were dropped."
        )
        self._disables = counter(
            "local_disables",
            "Times that the pod disabled speculation by itself, by reason code.",
            reason=LOWERING,
        )

    def observe_round(self, round_: Round) -> None:
        """Rounds are counted many at a time, since each forward pass empties the CPU's caches."""
        self._uncounted.append(round_)
        if len(self._uncounted) >= _MOST_UNCOUNTED:
            self._catch_up()

    def _catch_up(self) -> None:
        rounds, self._uncounted = self._uncounted, []
        for round_ in rounds:
            self._count(round_)

    def _count(self, round_: Round) -> None:
        self._failed_rounds.inc(round_.failure is not None)
        if not round_.rows:
            return
        accepted = sum(output.accepted for output in round_.outputs)
        self._tokens.inc(round_.tokens)
        self._rows.inc(round_.rows)
        self._timely.inc(round_.timely_tokens)
        self._proposer_rows.inc(round_.proposer_rows)
        for stage, seconds in zip(Stages._fields, round_.stages, strict=True):
            self._stages.labels(stage).inc(seconds)
        self._drafts.labels("accepted").inc(accepted)
        self._drafts.labels("rejected").inc(round_.drafts - accepted)
        for output in round_.outputs:
            for depth in range(1, output.accepted + bool(output.rejected) + 1):
                result = "accepted" if depth <= output.accepted else "rejected"
                self._drafts_by_depth.labels(str(depth), result).inc()
        self._shadow.labels("match").inc(round_.shadow_matches)
        self._shadow.labels("miss").inc(round_.shadow_proposals - round_.shadow_matches)
        self._rounds.labels(str(round_.depth)).inc()
        self._launches.labels("graph" if round_.rows <= self.graph_rows else "eager").inc()
        self._round_seconds.observe(round_.seconds)
        self._discarded.inc(round_.discarded)

    def observe_status(self, status: Status) -> None:
        self._census = status.census
        for disable in status.report.disables:
            if disable.lowers:
                self._disables.labels(disable.cause.reason_code).inc()

    def collect(self) -> Iterator[Metric]:
        self._catch_up()
        report, census = self._state.report, self._census
        yield from report_metrics(report)
        in_use = {report.profile_generation: 1} if report.profile_generation else {}
        yield family(
            GaugeMetricFamily, "profile_info", "1 for the profile in use.", "profile", in_use
        )
        pages = {"free": census.free_pages, "used": census.pages - census.free_pages}
        yield family(
            GaugeMetricFamily,
            "kv_pages",
            "Pages of the KV cache. Those that only keep a prefix count as free.",
            "state",
            pages,
        )
        states = {
            state.value: census.cache_states.get(state, 0)
            for state in CacheState
            if state not in _PASSING_STATES
        }
        yield family(
            GaugeMetricFamily,
            "sequences",
            "Choices in the engine. TARGET_FRONTIER and DRAFT_BEHIND follow a speculative round, "
            "and the two SPEC_DISABLED states a round at K=0.",
            "state",
            states,
        )
        audits = {it: census.audits.get(it, 0) for it in ("match", "mismatch", "skipped")}
        yield family(
            CounterMetricFamily,
            "audits",
            "Requests that the live audit chose to check against the target alone.",
            "result",
            audits,
        )
        yield from trigger_metrics(census.unready, report.suspended_for)
        yield from controller_metrics(census.signals)
        yield from placement_metrics(census.remote)
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        for kind, name, text, value in (
            (gauge, "failure_epoch", "Disables that the pod has reported.", report.disable_count),
            (counter, "preemptions", "Times that a request lost its KV cache.", census.preemptions),
            (counter, "reused_tokens", "Tokens found in the prefix cache.", census.reused_tokens),
        ):
            yield kind(f"{PREFIX}_{name}", text, value=value)

    def _counter(self, name: str, text: str, **labels: tuple[str, ...]) -> Counter:
        counter = Counter(name, text, list(labels), namespace=PREFIX, registry=self.registry)
        # A series that starts at 0 has a rate from its first event on.
        for values in product(*labels.values()) if labels else ():
            counter.labels(*values)
        return counter

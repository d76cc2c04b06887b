"""The operator's own metrics, and those of each release that it leads."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.reasons import OperatorReason
from specrelease_api.revisions import latch_on
from specrelease_api.status import Phase, ReleaseStatus

ReleaseKey = tuple[str, str]
"""A release's namespace and name."""
_Sample = tuple[str, dict[str, str], float]

_BY_HAND = (OperatorReason.MANUAL_ROLLBACK, OperatorReason.STOPPED)
_MARK_SECONDS = 3600
_MOST_MARKS = 16
_PREFIX = "specrelease_release_"
_FAMILIES = {
    "info": "Always 1. The labels `phase`, `rung` (the state), `stage` and `release_id` describe "
    "the revision in spec.",
    "ready": "1 while the Service has a ready pod. Absent at 0 replicas.",
    "stalled": "1 while a person is needed, with the Stalled condition's `reason`. Absent "
    "otherwise, and after a rollback or a stop by hand.",
    "latched": "1 while the stable revision or the candidate is latched, with its `release_id` "
    "and the latch's `trigger` and `reason`. Absent otherwise.",
    "failure_epoch": "The release's `status.failureEpoch`, which rises with each disable.",
    "exposure_ratio": "The share of the running stage's output tokens that were made speculating.",
    "goodput_ratio": "Goodput speculating over goodput at K=0. `source` is gate, for its latest "
    "analysis, or holdback. `bound` is mean, or for the gate also lower or upper.",
    "disable_timestamp_seconds": f"When each disable of the last hour began, at most {_MOST_MARKS} "
    "for a release. The labels `scope`, `trigger`, `reason`, `raised_by`, `release_id`, "
    "`profile`, `decision` and `failure_epoch` are from its DisableEvent.",
}


def _counter(name: str, text: str, *results: str) -> Counter:
    text += f" `result` is {', '.join(results[:-1])} or {results[-1]}."
    counter = Counter(f"specrelease_operator_{name}", text, ["result"])
    for result in results:  # A series that starts at 0 has a rate from its first event on.
        counter.labels(result)
    return counter


LEADER = Gauge("specrelease_operator_leader", "1 in the replica that leads.")
RECONCILES = _counter("reconciles", "Reconciliations of a release.", "done", "conflict", "failed")
RECONCILE_SECONDS = Histogram(
    "specrelease_operator_reconcile_duration_seconds", "How long one reconciliation took."
)
POSTS = _counter("webhook_posts", "Messages offered to the webhook.", "sent", "failed", "dropped")


class ReleaseMetrics:
    """Labels are not called `namespace` and `name`, which a scrape would take for the pod's."""

    def __init__(self) -> None:
        self._samples: dict[ReleaseKey, list[_Sample]] = {}
        self._marks: dict[ReleaseKey, list[tuple[DisableEventSpec, _Sample]]] = {}
        self._lines: dict[ReleaseKey, tuple[list[_Sample], dict[str, bytes]]] = {}
        """Each release's samples at the last scrape, and their lines by family."""

    def observe(
        self, release: ReleaseKey, status: ReleaseStatus, *, wants_pods: bool = True
    ) -> None:
        samples = list(_samples_of(status))
        if wants_pods and (is_ready := status.is_true("Ready")) is not None:
            samples.append(("ready", {}, is_ready))
        self._samples[release] = samples

    def mark(self, release: ReleaseKey, event: DisableEventSpec) -> bool:
        """Whether it begins a disable, and is not one more step of a known one."""
        marks = self._marks.get(release, [])
        if any(event.continues(known) for known, _ in marks):
            return False
        self._marks[release] = [*marks, (event, _mark(event))][-_MOST_MARKS:]
        return True

    def forget(self, release: ReleaseKey) -> None:
        self._samples.pop(release, None)
        self._marks.pop(release, None)

    def text(self) -> bytes:
        """Only what has changed is spelt again: a scrape's thread takes time from any rollback."""
        families = {
            name: [generate_latest(_Only(GaugeMetricFamily(_PREFIX + name, it)))]
            for name, it in _FAMILIES.items()
        }
        before, now = self._lines, {}
        for release, own in self._current().items():
            samples, lines = before.get(release, ([], {}))
            if samples != own:
                lines = _lines_of(release, own)
            now[release] = own, lines
            for family, text in lines.items():
                families[family].append(text)
        self._lines = now
        return b"".join(map(b"".join, families.values()))

    def _current(self) -> dict[ReleaseKey, list[_Sample]]:
        """It runs on a thread of its own, and so reads copies."""
        samples, since = self._samples.copy(), time.time() - _MARK_SECONDS
        for release, marks in self._marks.copy().items():
            recent = (sample for _, sample in marks if sample[2] > since)
            samples[release] = [*samples.get(release, ()), *recent]
        return samples


RELEASES = ReleaseMetrics()


def exposition() -> bytes:
    return generate_latest() + RELEASES.text()


@dataclass
class _Only(Collector):
    family: Metric

    def collect(self) -> Iterator[Metric]:
        yield self.family


def _lines_of(release: ReleaseKey, samples: list[_Sample]) -> dict[str, bytes]:
    """Without each family's two lines of heading, which all releases share."""
    whose = {"release_namespace": release[0], "release_name": release[1]}
    families = {it[0]: GaugeMetricFamily(_PREFIX + it[0], "") for it in samples}
    for name, labels, value in samples:
        families[name].add_sample(_PREFIX + name, whose | labels, value)
    return {name: generate_latest(_Only(it)).split(b"\n", 2)[2] for name, it in families.items()}


def _samples_of(status: ReleaseStatus) -> Iterator[_Sample]:
    where = {"phase": status.phase, "rung": status.state, "stage": status.stage}
    yield "info", _labels(**where, release_id=status.release_id), 1
    yield "failure_epoch", {}, status.failure_epoch or 0
    # Whoever rolled it back or stopped it needs no page about that.
    if (stall := status.holds("Stalled")) and stall.reason not in _BY_HAND:
        yield "stalled", {"reason": stall.reason}, 1
    in_use = {it.revision for it in (status.stable, status.candidate) if it}
    latches = {
        it.release_id: latch
        for it in status.revisions
        if it.name in in_use and (latch := latch_on(it, status.latches))
    }
    for identity, latch in latches.items():
        why = {"trigger": latch.cause.trigger, "reason": latch.cause.reason_code}
        yield "latched", _labels(**why, release_id=identity), 1
    if status.phase is Phase.CANARY and status.progress and status.progress.stages:
        stage = status.progress.stages[-1]
        yield "exposure_ratio", {}, stage.exposure / 100
        if gain := stage.look and stage.look.gain:
            bounds = {"mean": gain.estimate, "lower": gain.lower, "upper": gain.upper}
            for bound, percent in bounds.items():
                yield "goodput_ratio", {"source": "gate", "bound": bound}, 1 + percent / 100
    serving = status.revision(status.stable.revision) if status.stable else None
    if serving and serving.holdback and (recent := serving.holdback.recent_gain) is not None:
        yield "goodput_ratio", {"source": "holdback", "bound": "mean"}, 1 + recent / 100


def _mark(event: DisableEventSpec) -> _Sample:
    labels = _labels(
        scope=event.scope,
        trigger=event.trigger,
        reason=event.reason_code,
        raised_by=event.pod,
        release_id=event.release_id,
        profile=event.profile_generation,
        decision=event.controller_decision_id,
        failure_epoch=event.failure_epoch,
    )
    return "disable_timestamp_seconds", labels, event.time.timestamp()


def _labels(**values: object) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value is not None}

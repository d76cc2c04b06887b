"""A target's metrics of its remote drafter."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from specrelease_api.bundle import Coordination
from specrelease_pod.serving.families import PREFIX, family
from specrelease_runtime.remote.tally import AskOutcome, Fate, LinkTally, Part

_MODES = (Coordination.ORDINARY, Coordination.PARALLEL)


def placement_metrics(tally: LinkTally | None) -> Iterator[Metric]:
    if tally is None:
        return
    counter, gauge = CounterMetricFamily, GaugeMetricFamily
    for name, text, label, keys, counts in (
        (
            "asks",
            "Calls to the drafter that ended, probes included.",
            "outcome",
            AskOutcome,
            tally.asks,
        ),
        (
            "seconds",
            "The time of answered calls; queue and compute are the drafter's. An answer that came"
            " during verification is given the last transfer time measured.",
            "part",
            Part,
            tally.seconds,
        ),
        (
            "lookaheads",
            "Proposals made while the last were being verified: reused, invalidated by a wrong "
            "guess, or cancelled by the request's end.",
            "fate",
            Fate,
            tally.lookaheads,
        ),
        ("rounds", "Rounds that wanted drafts.", "coordination", _MODES, tally.rounds),
    ):
        values = {str(key): counts[key] for key in keys}
        yield family(counter, f"remote_{name}", text, label, values)
    for kind, name, text, value in (
        (counter, "idle_seconds", "Time spent waiting for the drafter.", tally.idle_seconds),
        (counter, "stale_answers", "Late, duplicate or outdated answers.", tally.stale),
        (
            counter,
            "neighbours",
            "Other pods' requests in the same batches of the drafter.",
            tally.neighbours,
        ),
        (gauge, "connected", "1 while linked to a drafter.", tally.is_connected),
        (
            gauge,
            "invalidation_ratio",
            "The share of requests whose drafts were invalidated, over recent parallel rounds.",
            tally.invalidation,
        ),
        (
            gauge,
            "critical_invalidation_ratio",
            "The invalidation ratio up to which parallel rounds are faster than ordinary ones, "
            "once coordination auto has timed both.",
            tally.critical_invalidation,
        ),
    ):
        if value is not None:
            yield kind(f"{PREFIX}_remote_{name}", text, value=value)

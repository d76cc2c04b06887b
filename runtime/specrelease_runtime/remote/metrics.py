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
        ("asks", "Asks of the drafter that ended.", "outcome", AskOutcome, tally.asks),
        ("seconds", "The time of answered asks.", "part", Part, tally.seconds),
        ("lookaheads", "Drafts made during verification.", "fate", Fate, tally.lookaheads),
        ("rounds", "Rounds that wanted drafts.", "coordination", _MODES, tally.rounds),
    ):
        values = {str(key): counts[key] for key in keys}
        yield family(counter, f"remote_{name}", text, label, values)
    for kind, name, text, value in (
        (counter, "idle_seconds", "Time spent waiting for the drafter.", tally.idle_seconds),
        (counter, "stale_answers", "Late, duplicate or outdated answers.", tally.stale),
        (counter, "neighbours", "Other targets' requests in our batches.", tally.neighbours),
        (gauge, "connected", "1 while linked to a drafter.", tally.is_connected),
        (gauge, "invalidation_ratio", "r, over recent parallel rounds.", tally.invalidation),
        (gauge, "critical_invalidation_ratio", "r*, as measured.", tally.critical_invalidation),
    ):
        if value is not None:
            yield kind(f"{PREFIX}_remote_{name}", text, value=value)

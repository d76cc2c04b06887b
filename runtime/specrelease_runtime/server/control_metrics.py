"""The metrics of the depth controller and the triggers. A reading that is unknown has no series."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from specrelease_api.ladder import Trigger
from specrelease_api.reasons import Reason
from specrelease_pod.depth.decision import Why
from specrelease_pod.depth.load import Sign
from specrelease_pod.depth.signals import Signals
from specrelease_pod.serving.families import PREFIX, family

READINESS = tuple(it.value for it in Reason if it.trigger is Trigger.READINESS)
LOWERING = tuple(it.value for it in Reason if it not in READINESS)


def trigger_metrics(unready: Mapping[str, int], suspended_for: str | None) -> Iterator[Metric]:
    counts = {it: unready.get(it, 0) for it in READINESS}
    yield family(
        CounterMetricFamily,
        "unready",
        "Times that a request or a round ran at K=0 for a readiness reason.",
        "reason",
        counts,
    )
    held = {it: it == suspended_for for it in LOWERING}
    yield family(
        GaugeMetricFamily,
        "suspended",
        "1 while this reason code suspends speculation in the pod.",
        "reason",
        held,
    )


def controller_metrics(signals: Signals) -> Iterator[Metric]:
    load, decision = signals.load, signals.decision
    choice = decision.choice if decision else None
    feasible = sum(it.refused is None for it in choice.candidates) if choice else 0
    for name, text, value in (
        (
            "depth",
            "The K of the depth controller's last decision.",
            choice.depth if choice else None,
        ),
        (
            "feasible_depths",
            "Depths that the last decision could choose.",
            choice and max(feasible, 1),
        ),
        (
            "memory_headroom_bytes",
            "Memory left for drafts. ReserveBreached judges it.",
            signals.headroom_bytes,
        ),
        (
            "profile_drift",
            "The median recent round's time over the most that the profile allows. ProfileDrifted"
            " judges it.",
            signals.drift,
        ),
        (
            "stability_margin",
            "1 minus the arrival rate times the engine time that each request adds. At 0 the "
            "queue grows without bound. StabilityMarginLow judges it.",
            load.margin,
        ),
        ("arrival_rate", "Choices that arrive in a second.", load.arrival_rate),
        ("waiting", "Choices that wait for the batch.", load.waiting),
    ):
        if value is not None:
            yield GaugeMetricFamily(f"{PREFIX}_{name}", text, value=value)
    whys = {why.value: signals.decisions.get(why, 0) for why in Why}
    yield family(
        CounterMetricFamily,
        "decisions",
        "Decisions of K, by what settled them: the policy names it (configured), it scored "
        "best, no other was better by enough (held), or it was tried in order to learn "
        "(probe). The others say why K was 0.",
        "why",
        whys,
    )
    rates = {str(depth): rate for depth, rate in enumerate(signals.acceptance, 1)}
    yield family(
        GaugeMetricFamily,
        "acceptance",
        "The estimated chance that a draft at this depth is accepted, once it is reached.",
        "depth",
        rates,
    )
    by_traffic = GaugeMetricFamily(
        f"{PREFIX}_segment_acceptance_ratio",
        "The recent share of first drafts accepted. The sampler is greedy, cool (a temperature up "
        "to 0.7) or hot. The context is short (up to 512 tokens), medium (4,096) or long.",
        labels=["sampler", "context"],
    )
    for kind, share in signals.acceptance_by_traffic.items():
        by_traffic.add_metric(kind, share)
    yield by_traffic
    ratio = signals.utility._asdict() if signals.utility else {}
    yield family(
        GaugeMetricFamily,
        "goodput_ratio",
        "The goodput of recent speculative rounds, over that of K=0.",
        "bound",
        ratio,
    )
    signs = {sign.value: sign in load.signs for sign in Sign}
    yield family(
        GaugeMetricFamily,
        "saturation",
        "1 while a sign of saturation shows. With two, the pod counts as saturated.",
        "sign",
        signs,
    )

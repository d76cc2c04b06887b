"""docs/metrics.md: what each real collector yields once every reading is known."""

from collections.abc import Iterable
from concurrent.futures import Executor
from unittest.mock import Mock

from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from hack.scripts.pages.markdown import codes, document, table
from hack.scripts.pages.module_docs import attribute_docs, rule
from specrelease_api.agent import AdapterDrafts
from specrelease_api.control import Report
from specrelease_api.engines.driver import Drafts
from specrelease_api.ladder import Rung
from specrelease_api.latency import Latency
from specrelease_api.status import ReleaseStatus
from specrelease_operator.metrics import ReleaseMetrics
from specrelease_pod.agent.metrics import AgentMetrics
from specrelease_pod.depth.decision import DepthChoice, Why
from specrelease_pod.depth.load import LoadFit, Sign
from specrelease_pod.depth.signals import Signals, Utility
from specrelease_runtime.link import Census
from specrelease_runtime.remote.desk import Desk
from specrelease_runtime.remote.metrics import placement_metrics
from specrelease_runtime.remote.tally import LinkTally
from specrelease_runtime.server.metrics import Metrics

# The values of these labels are only examples here.
_OPEN = {"adapter", "context", "depth", "hardware", "limit", "profile", "release_id", "sampler"}
_MOST_VALUES = 8
_REPORT = Report(release_id="-", boot_id="-", rung=Rung.ENABLED, profile_generation="-")
_LIMITS = dict.fromkeys(Latency, 1.0)


def page() -> str:
    built_in, agent = _by_name(_of_the_built_in_engine()), _by_name(_of_an_agent())
    common = built_in.keys() & agent.keys()
    tally = LinkTally(invalidation=0, critical_invalidation=0)
    return document(
        "# Metrics and logs",
        "Pods serve `/metrics` on their serving port. A reading that is not yet known has no "
        "series. A *choice* is one of a request's `n` replies.",
        "## Every pod",
        _table(built_in[name] for name in common),
        "## The built-in engine",
        _table(built_in[name] for name in built_in.keys() - common),
        table(("Sign of saturation", "Shows when"), _signs()),
        "## A stock engine's agent",
        "Its `/metrics` also has the engine's own.",
        _table(agent[name] for name in agent.keys() - common),
        "## Pods that use a remote drafter",
        _table(placement_metrics(tally)),
        "## A remote drafter",
        _table(Desk("-", Executor()).registry.collect()),
        "## The operator",
        _table(it for it in REGISTRY.collect() if it.name.startswith("specrelease_operator_")),
        "## Each release",
        *_of_releases(),
        "## Logs",
        rule("specrelease_api.logs", "Field", "Meaning"),
        "### The access log",
        rule("specrelease_pod.serving.access", "Field", "Meaning"),
    )


def _of_the_built_in_engine() -> Iterable[Metric]:
    metrics = Metrics(Mock(report=_REPORT))
    metrics.requests.limit(_LIMITS)
    signals = Signals(
        load=LoadFit(marginal_seconds=0),
        drift=0,
        utility=Utility(1, 1, 1),
        acceptance=(1,),
        acceptance_by_traffic={("-", "-"): 1},
        decision=Mock(choice=DepthChoice(0, Why.BEST)),
    )
    metrics.observe_status(Mock(report=_REPORT, census=Census(signals=signals)))
    return metrics.registry.collect()


def _signs() -> Iterable[tuple[str, str]]:
    meanings = attribute_docs("specrelease_pod.depth.load:Sign")
    return ((f"`{sign}`", meanings[sign.name]) for sign in Sign)


def _of_an_agent() -> Iterable[Metric]:
    metrics, adapter = AgentMetrics(), AdapterDrafts(name="-", drafted=0, accepted=0)
    metrics.requests.limit(_LIMITS)
    metrics.text(_REPORT.replace(adapters=(adapter,)), Drafts(0, 0))
    return metrics.registry.collect()


def _of_releases() -> tuple[str, str]:
    """Their other labels come and go with the status, so each help text names its own."""
    metrics = ReleaseMetrics()
    metrics.observe(("-", "-"), ReleaseStatus())
    families = list(text_string_to_metric_families(metrics.text().decode()))
    labels = set.intersection(*(set(it.labels) for one in families for it in one.samples))
    rows = ((f"`{it.name}`", it.type, it.documentation) for it in families)
    return (
        f"The operator that leads exports these. Each has the labels {codes(sorted(labels))}, "
        "and those that its meaning names.",
        table(("Metric", "Type", "Meaning"), sorted(rows)),
    )


def _by_name(metrics: Iterable[Metric]) -> dict[str, Metric]:
    return {it.name: it for it in metrics}


def _table(metrics: Iterable[Metric]) -> str:
    return table(("Metric", "Type", "Labels", "Meaning"), sorted(map(_row, metrics)))


def _row(metric: Metric) -> tuple[str, ...]:
    labels: dict[str, dict[str, None]] = {}
    for sample in metric.samples:
        for name, value in sample.labels.items():
            labels.setdefault(name, {})[value or '""'] = None
    labels.pop("le", None)
    shown = (
        f"`{name}`" + ("" if name in _OPEN or len(it) > _MOST_VALUES else f" ({', '.join(it)})")
        for name, it in labels.items()
    )
    name = metric.name + ("_total" if metric.type == "counter" else "")
    return f"`{name}`", metric.type, ", ".join(shown), metric.documentation

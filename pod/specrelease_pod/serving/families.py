"""Metrics that are read at each scrape, and not counted as things happen."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from specrelease_api.control import Report
from specrelease_api.ladder import LADDER, Rung

PREFIX = "specrelease"


def family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    text: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    metric = kind(f"{PREFIX}_{name}", text, labels=[label])
    for key, value in values.items():
        metric.add_metric([key], value)
    return metric


def report_metrics(report: Report) -> Iterator[Metric]:
    """What any pod says of itself, whatever its engine."""
    info = GaugeMetricFamily(
        f"{PREFIX}_runtime_info",
        "Always 1. The labels give the pod's release ID and hardware class.",
        labels=["release_id", "hardware"],
    )
    info.add_metric([report.release_id, report.hardware or ""], 1)
    yield info
    rungs = {rung.value: rung is report.rung for rung in LADDER if rung is not Rung.PRIOR_RELEASE}
    yield family(GaugeMetricFamily, "rung", "1 for the state that the pod is in.", "rung", rungs)
    streams = report.open_streams
    yield GaugeMetricFamily(f"{PREFIX}_open_streams", "Requests being answered.", value=streams)

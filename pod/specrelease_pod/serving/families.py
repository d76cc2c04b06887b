"""Metrics that are read at each scrape, and not counted as things happen."""

from collections.abc import Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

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

"""The times that a client feels, as pods count them for Prometheus."""

from enum import StrEnum

SHORT_BUCKETS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
LONG_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)


class Latency(StrEnum):
    FIRST_TOKEN = "time_to_first_token"
    PER_TOKEN = "time_per_output_token"
    DURATION = "request_duration"

    @property
    def histogram(self) -> str:
        return f"specrelease_{self}_seconds"

    @property
    def buckets(self) -> tuple[float, ...]:
        """Pods keep the image that they were sealed with, so these can never change."""
        return SHORT_BUCKETS if self is Latency.PER_TOKEN else LONG_BUCKETS

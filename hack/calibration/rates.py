"""Rates with their intervals, as rows of a Markdown table."""

from collections.abc import Iterable

from scipy.stats import binomtest


def rate(events: Iterable[object]) -> str:
    """In percent, with the exact two-sided 95% interval."""
    outcomes = [bool(event) for event in events]
    test = binomtest(sum(outcomes), len(outcomes))
    low, high = test.proportion_ci()
    return f"{100 * test.statistic:.1f} ({100 * low:.1f}-{100 * high:.1f})"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"

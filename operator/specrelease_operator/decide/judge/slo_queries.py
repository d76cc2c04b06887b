"""The SLO's limits as PromQL. Each query gives a percent of requests, by counting them."""

from dataclasses import dataclass

from specrelease_api.latency import Latency
from specrelease_api.outcomes import LABELS, RequestOutcome

_SERVED, _FAILED, _REFUSED, _ABANDONED = (
    "|".join(LABELS[RequestOutcome(it)]) for it in ("served", "failed", "refused", "abandoned")
)
# The square root of a count varies by about a half, so this is three standard deviations.
_CHANCE = 1.5


@dataclass(frozen=True)
class Window:
    """Some pods of a namespace, as a regular expression, over the last seconds."""

    namespace: str
    pods: str
    seconds: int

    def increase(self, counter: str, *matchers: str) -> str:
        labels = ",".join((f'namespace="{self.namespace}",pod=~"{self.pods}"', *matchers))
        return f"increase({counter}{{{labels}}}[{self.seconds}s])"

    def requests(self, *outcomes: str) -> str:
        matchers = [f'outcome=~"{"|".join(outcomes)}"'] if outcomes else []
        return self.increase("specrelease_requests_total", *matchers)


def percent_over(
    latency: Latency, limit: float, pods: Window, older: Window | None, *, at_most: bool = False
) -> str:
    """`older` pods have only a histogram, which cannot place the requests in the limit's own
    bucket. They count as within the limit, or with `at_most` as over it."""
    counted = "specrelease_slo_requests_total", f'latency="{latency}",limit="{float(limit)}"'
    within, every = pods.increase(*counted, 'result="within"'), pods.increase(*counted)
    if older:
        buckets = f"{latency.histogram}_bucket"
        below = [float(it) for it in latency.buckets if it <= limit]
        above = [float(it) for it in latency.buckets if it >= limit]
        bound = (below[-1] if below else None) if at_most else (above[0] if above else "+Inf")
        total = older.increase(buckets, 'le="+Inf"')
        within += " or " + (older.increase(buckets, f'le="{bound}"') if bound else f"0 * {total}")
        every += f" or {total}"
    return f"100 * (1 - sum({within}) / sum({every}))"


def percent_lost(pods: Window, tested: Window, baseline: Window, *, stock: bool = False) -> str:
    """Failed requests, and those that `tested` refuses or loses beyond the baseline's share."""
    fine, failed = f"sum({pods.requests(_SERVED, _ABANDONED)})", f"sum({pods.requests(_FAILED)})"
    excess = _excess(tested, baseline, _REFUSED, _ABANDONED, *[_FAILED] * stock)
    if stock:
        # It may refuse a client's mistake with 500, so while the baseline fails requests too,
        # failures are compared like refusals.
        theirs = f"sum by (outcome) ({baseline.requests(_FAILED)})"
        excess = f"{excess} unless {theirs} == 0"
        failed = f"(0 * sum({theirs} > 0) or {failed})"
    return f"100 * (1 - {fine} / ({fine} + {failed} + (sum({excess}) or vector(0))))"


def _excess(tested: Window, baseline: Window, *outcomes: str) -> str:
    """By each outcome alone, so that a fall in one hides no rise in another."""
    ours, theirs = (
        f"sqrt(sum by (outcome) ({it.requests(*outcomes)}))" for it in (tested, baseline)
    )
    # A bad client's requests may be shared out like everyone's, or evenly over the pods while
    # good clients keep their connections to the old ones. The larger share is allowed.
    by_requests, by_pods = (
        f"{measure.format(tested.requests())} / {measure.format(baseline.requests())}"
        for measure in ("sum({})", "count(sum by (pod) ({}) > 0)")
    )
    share = f"scalar(clamp_min({by_requests}, scalar({by_pods})))"
    excess = f"clamp_min({ours} - {_CHANCE}, 0) ^ 2 - {share} * ({theirs} + {_CHANCE}) ^ 2"
    return f"{excess} > 0"

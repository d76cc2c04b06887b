"""What a canary asks Prometheus, and what it remembers of the answers."""

import re
from datetime import datetime
from enum import StrEnum

from pydantic import Field

from specrelease_api.latency import Latency
from specrelease_api.wire import DnsLabel, Rule, RuledInput, Value

PLACEHOLDERS = ("namespace", "release", "candidatePods", "stablePods")
# As we, shells, Grafana, Flagger and Argo Rollouts write a variable. `$1` is a regex's group.
_VARIABLE = re.compile(r"\$[{(]?([A-Za-z_]\w*)(?:(?::\w+)?[})])?|\{\{\s*([\w.-]+)\s*\}\}")


class Check(RuledInput):
    """A PromQL query of your own, whose one number must stay within bounds."""

    rules = (
        Rule(
            "a check needs min or max, or it could never fail",
            "has(self.min) || has(self.max)",
            lambda it: it.min is not None or it.max is not None,
        ),
        Rule(
            "min is above max, so the check could never pass",
            "!has(self.min) || !has(self.max) || self.min <= self.max",
            lambda it: it.min is None or it.max is None or it.min <= it.max,
        ),
    )

    name: DnsLabel
    """Shown in status and in a DisableEvent."""
    query: str = Field(min_length=1, max_length=2000)
    """`$namespace`, `$release`, `$candidatePods` and `$stablePods` are filled in. The last two are
    regular expressions for pod names. They leave out a remote drafter's. A query reads only series
    with the release's `namespace` label, unless the chart's `prometheus.confineToNamespace` is
    false."""
    min: float | None = None
    """The least value that passes."""
    max: float | None = None
    """The greatest value that passes."""

    @property
    def unfilled(self) -> dict[str, str]:
        """Each variable that would reach Prometheus as it is written, and its bare name.

        No validator refuses these, since releases that are stored with one must still open.
        """
        groups = re.findall(r"\(\?P?<(\w+)>", self.query)  # For label_replace.
        return {
            it[0]: it[1] or it[2]
            for it in _VARIABLE.finditer(self.query)
            if it[1] not in groups and not (it[1] in PLACEHOLDERS and it[0][1].isalpha())
        }


class Slo(RuledInput):
    """Limits on the whole service, over all its revisions. The pods' series need the labels
    `namespace` and `pod`. Pods count against these very limits, so nothing is interpolated, and an
    edit has a reading two scrapes later. An idle service has no reading and never passes, even with
    `canary.replay`."""

    rules = (
        Rule(
            "an SLO needs a limit, or it could never fail",
            "has(self.maxTtftSeconds) || has(self.maxTpotSeconds) || has(self.maxRequestSeconds)"
            " || has(self.maxErrorPercent)",
            lambda it: it.latency_limits or it.max_error_percent is not None,
        ),
    )

    max_ttft_seconds: float | None = Field(None, gt=0)
    """On time to first token."""
    max_tpot_seconds: float | None = Field(None, gt=0)
    """On time per output token."""
    max_request_seconds: float | None = Field(None, gt=0)
    """On a request's whole time."""
    max_error_percent: float | None = Field(None, ge=0, lt=100)
    """On the share of admitted requests that fail, together with those that the candidate refuses,
    or its clients abandon, beyond the baseline's share. The baseline is the stable revision, or
    with none, the candidate's target-only pods. A stock engine may refuse a mistake with 500, so
    there failures are compared too while the baseline has any."""
    quantile: float = Field(0.99, ge=0.5, le=0.999)
    """The share of requests that must be within each limit on time."""
    window_seconds: int = Field(300, ge=5, le=86400)
    """How far back each reading goes. Give it at least four scrape intervals."""

    @property
    def latency_limits(self) -> dict[Latency, float]:
        limits = {
            Latency.FIRST_TOKEN: self.max_ttft_seconds,
            Latency.PER_TOKEN: self.max_tpot_seconds,
            Latency.DURATION: self.max_request_seconds,
        }
        return {latency: limit for latency, limit in limits.items() if limit}


class Prometheus(RuledInput):
    """Asked in every stage, of the Prometheus that the chart names. A stage passes only while every
    answer is within its bounds. The checks end with the promotion."""

    rules = (
        Rule(
            "give slo or checks, or leave prometheus out",
            "has(self.slo) || size(self.checks) > 0",
            lambda it: it.slo or it.checks,
        ),
        Rule(
            "check names must differ",
            "self.checks.all(a, self.checks.exists_one(b, a.name == b.name))",
            lambda it: len({check.name for check in it.checks}) == len(it.checks),
        ),
    )

    slo: Slo | None = None
    checks: tuple[Check, ...] = Field((), max_length=16)
    """Your own queries."""
    interval_seconds: int = Field(30, ge=1, le=3600)
    """The time between readings."""
    failure_limit: int = Field(3, ge=1, le=100)
    """The readings that must be out of bounds, with none within them in between, to fail the
    candidate."""


class CheckState(StrEnum):
    MET = "Met"
    BREACHED = "Breached"
    UNAVAILABLE = "Unavailable"


class CheckStatus(Value):
    """The latest reading of one check or SLO limit."""

    name: str
    """The check's name, or `slo.` and the limit's field."""
    state: CheckState
    """Only Met lets a stage pass, and only Breached counts against the candidate. Unavailable is
    anything but one finite number: no series, several, NaN, a warning, partial data, an error, a
    timeout or an answer over 256 KiB. The stage then waits, up to its deadline."""
    message: str
    """The reading in words."""
    time: datetime
    """When it was asked for."""
    value: float | None = None
    """The number that came back. For an SLO limit, a percent of requests."""
    breaches: int = 0
    """The readings out of bounds since the last one within them."""
    candidate_only: bool | None = None
    """For an SLO limit that has had a reading: whether the service was past it at the first, so
    that the candidate's pods are judged alone and a fix can roll out."""

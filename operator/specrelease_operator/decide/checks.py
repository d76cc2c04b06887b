"""SLO guards and the user's PromQL checks: what to ask Prometheus, and what its answers mean."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from specrelease_api.checks import CheckState, CheckStatus, Prometheus, Slo
from specrelease_api.ladder import Cause
from specrelease_api.reasons import OperatorReason
from specrelease_operator.decide.plan import Plan
from specrelease_operator.world import Reading

_PLACEHOLDER = re.compile(r"\$(namespace|release|candidatePods|stablePods)\b")
_HISTOGRAMS = {
    "maxTtftSeconds": "specrelease_time_to_first_token_seconds",
    "maxTpotSeconds": "specrelease_time_per_output_token_seconds",
    "maxRequestSeconds": "specrelease_request_duration_seconds",
}
# After the revision comes `spec-` or a ReplicaSet's hash, which has no r, or else `drafter-`.
# Kubernetes may cut that word short, and PromQL has no lookahead.
_NOT_A_DRAFTER = ".[^r].*"
_QUOTED_CHARACTERS = 300
# Beyond the interval, for a slow answer.
_STALE_SECONDS = 60


@dataclass(frozen=True)
class _Guard:
    name: str
    query: str
    least: float | None
    most: float | None
    is_slo: bool = False


def take_readings(plan: Plan) -> Cause | None:
    """Ask for this stage's queries and remember the new answers. Returns the harm, if any."""
    if (settings := plan.spec.canary.prometheus) is None:
        return None
    known, harm = {status.name: status for status in plan.progress.checks}, None
    for guard in _guards(plan, settings):
        plan.queries[guard.query] = settings.interval_seconds
        before, reading = known.get(guard.name), plan.world.readings.get(guard.query)
        if reading is not None and (before is None or reading.time > before.time):
            known[guard.name] = status = _judge(guard, reading, before)
            if status.breaches >= settings.failure_limit:
                harm = harm or _harm(guard, status)
    plan.progress = plan.progress.replace(checks=tuple(known.values()))
    return harm


def doubt_about_checks(plan: Plan) -> str | None:
    """Why the current stage may not pass yet."""
    if (settings := plan.spec.canary.prometheus) is None:
        return None
    known = {status.name: status for status in plan.progress.checks}
    for guard in _guards(plan, settings):
        status = known.get(guard.name)
        if (
            status is None
            or status.time < plan.progress.stages[-1].started_at
            or plan.seconds_since(status.time) > settings.interval_seconds + _STALE_SECONDS
        ):
            return f"check {guard.name} is waiting for a reading"
        if status.state is not CheckState.MET:
            return f"check {guard.name}: {status.message}"
    return None


def _guards(plan: Plan, settings: Prometheus) -> Iterator[_Guard]:
    world, stable = plan.world, plan.stable or plan.current
    # Kubernetes names and hex digits: none can end a PromQL string, or mean anything in a regex.
    values = {
        "namespace": world.namespace,
        "release": world.name,
        "candidatePods": f"{world.name}-{plan.current.name}-{_NOT_A_DRAFTER}",
        "stablePods": f"{world.name}-{stable.name}-{_NOT_A_DRAFTER}",
    }
    for check in settings.checks:
        query = _PLACEHOLDER.sub(lambda match: values[match[1]], check.query)
        yield _Guard(check.name, query, check.min, check.max)
    if settings.slo is None:
        return
    narrowed = {status.name for status in plan.progress.checks if status.candidate_only}
    for field, limit in settings.slo.to_json().items():
        if field.startswith("max"):
            name, every_pod = f"slo.{field}", f"{world.name}-[0-9a-f]{{10}}-{_NOT_A_DRAFTER}"
            pods = values["candidatePods"] if name in narrowed else every_pod
            labels = f'namespace="{world.namespace}",pod=~"{pods}"'
            yield _Guard(name, _slo_query(settings.slo, field, labels), None, limit, is_slo=True)


def _slo_query(slo: Slo, field: str, labels: str) -> str:
    window = f"[{slo.window_seconds}s]"
    if histogram := _HISTOGRAMS.get(field):
        buckets = f"sum by (le) (rate({histogram}_bucket{{{labels}}}{window}))"
        return f"histogram_quantile({slo.quantile}, {buckets})"
    failed, admitted = (
        f'sum(rate(specrelease_requests_total{{{labels},outcome=~"{outcomes}"}}{window}))'
        for outcomes in ("failed", "failed|completed|cancelled")
    )
    return f"100 * {failed} / {admitted}"


def _judge(guard: _Guard, reading: Reading, before: CheckStatus | None) -> CheckStatus:
    status = CheckStatus(
        name=guard.name,
        state=CheckState.UNAVAILABLE,
        message=f"{reading.problem}, for the query {guard.query[:_QUOTED_CHARACTERS]}",
        time=reading.time,
        value=reading.value,
        breaches=before.breaches if before else 0,
        candidate_only=before.candidate_only if before else None,
    )
    if (value := reading.value) is None:
        return status
    bound = _crossed(guard, value)
    is_first = guard.is_slo and status.candidate_only is None
    if is_first:
        status = status.replace(candidate_only=bound is not None)
    if bound is None:
        return status.replace(state=CheckState.MET, message=f"{value:g} is in bounds", breaches=0)
    return status.replace(
        state=CheckState.BREACHED,
        message=f"{value:g} is {'above' if value > bound else 'below'} {bound:g}",
        breaches=status.breaches + (not is_first),
    )


def _crossed(guard: _Guard, value: float) -> float | None:
    if guard.most is not None and value > guard.most:
        return guard.most
    return guard.least if guard.least is not None and value < guard.least else None


def _harm(guard: _Guard, status: CheckStatus) -> Cause:
    reason = OperatorReason.SLO_GUARD_FAILED if guard.is_slo else OperatorReason.CHECK_FAILED
    return reason.cause(
        f"check {guard.name} failed {status.breaches} readings: {status.message}",
        observed=status.value,
        threshold=_crossed(guard, status.value or 0),
    )

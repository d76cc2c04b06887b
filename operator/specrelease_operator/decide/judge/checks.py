"""SLO guards and the user's PromQL checks: what to ask Prometheus, and what its answers mean."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from specrelease_api.checks import PLACEHOLDERS, CheckState, CheckStatus, Prometheus, Slo
from specrelease_api.ladder import Cause
from specrelease_api.latency import Latency
from specrelease_api.reasons import OperatorReason
from specrelease_operator.decide.judge.slo_queries import Window, percent_lost, percent_over
from specrelease_operator.decide.state import State
from specrelease_operator.world import QueryResult

_PLACEHOLDER = re.compile(rf"\$({'|'.join(PLACEHOLDERS)})\b")
_FIELDS = {
    Latency.FIRST_TOKEN: "maxTtftSeconds",
    Latency.PER_TOKEN: "maxTpotSeconds",
    Latency.DURATION: "maxRequestSeconds",
}
_FIRST_PROTOCOL_WITH_LIMITS = 3
# After the revision comes `spec-`, a number or a ReplicaSet's hash, which has no r, or else
# `drafter-`. Kubernetes may cut that word short, and PromQL has no lookahead.
_NOT_A_DRAFTER = ".([^r].*)?"
_QUOTED_CHARACTERS = 300
# A share that is exactly at its limit must not pass it by rounding.
_DIGITS = 6
# Beyond the interval, for a slow answer.
_STALE_SECONDS = 60


@dataclass(frozen=True)
class _Guard:
    name: str
    query: str
    least: float | None
    most: float | None
    counts: str | None = None
    """For an SLO limit, what became of the requests that it counts."""
    hint: str = ""
    """Why else it may have no reading."""

    @property
    def is_slo(self) -> bool:
        return self.counts is not None


def latency_limits(state: State) -> dict[Latency, float]:
    """Pods count against them between canaries too, so that a first reading has its history."""
    settings = state.spec.canary.prometheus
    return settings.slo.latency_limits if settings and settings.slo else {}


def queries(state: State) -> dict[str, int]:
    """What to keep asking while a stage runs, each with the seconds between readings."""
    if (settings := state.spec.canary.prometheus) is None:
        return {}
    return {guard.query: settings.interval_seconds for guard in _guards(state, settings)}


def judge_readings(state: State) -> tuple[State, Cause | None]:
    """Remember the new answers. Also returns the harm that they show, if any."""
    if (settings := state.spec.canary.prometheus) is None:
        return state, None
    known, harm = {status.name: status for status in state.progress.checks}, None
    for guard in _guards(state, settings):
        before, reading = known.get(guard.name), state.world.readings.get(guard.query)
        if reading is not None and (before is None or reading.time > before.time):
            known[guard.name] = status = _judge(guard, reading, before)
            if status.breaches >= settings.failure_limit:
                harm = harm or _harm(guard, status)
    return state.with_progress(checks=tuple(known.values())), harm


def doubt_about_checks(state: State) -> str | None:
    """Why the current stage may not pass yet."""
    if (settings := state.spec.canary.prometheus) is None:
        return None
    known = {status.name: status for status in state.progress.checks}
    for guard in _guards(state, settings):
        status = known.get(guard.name)
        if (
            status is None
            or status.time < state.progress.stages[-1].started_at
            or state.seconds_since(status.time) > settings.interval_seconds + _STALE_SECONDS
        ):
            return f"check {guard.name} is waiting for a reading"
        if status.state is not CheckState.MET:
            return f"check {guard.name}: {status.message}"
    return None


def _guards(state: State, settings: Prometheus) -> Iterator[_Guard]:
    world, stable = state.world, state.stable or state.current
    # Kubernetes names and hex digits: none can end a PromQL string, or mean anything in a regex.
    values = {
        "namespace": world.namespace,
        "release": world.name,
        "candidatePods": _pods_of(state, state.current.name),
        "stablePods": _pods_of(state, stable.name),
    }
    for check in settings.checks:
        query = _PLACEHOLDER.sub(lambda match: values[match[1]], check.query)
        yield _Guard(check.name, query, check.min, check.max)
    if slo := settings.slo:
        for latency, limit in slo.latency_limits.items():
            yield _latency_guard(state, slo, latency, limit)
        if slo.max_error_percent is not None:
            yield _error_guard(state, slo)


def _pods_of(state: State, revisions: str, kind: str = _NOT_A_DRAFTER) -> str:
    return f"{state.world.name}-{revisions}-{kind}"


def _is_narrowed(state: State, name: str) -> bool:
    return any(status.candidate_only for status in state.progress.checks if status.name == name)


def _judged(state: State, slo: Slo, name: str) -> Window:
    revisions = state.current.name if _is_narrowed(state, name) else "[0-9a-f]{10}"
    return Window(state.world.namespace, _pods_of(state, revisions), slo.window_seconds)


def _latency_guard(state: State, slo: Slo, latency: Latency, limit: float) -> _Guard:
    name, most = f"slo.{_FIELDS[latency]}", round(100 * (1 - slo.quantile), _DIGITS)
    older = {
        pod.revision
        for pod in state.world.pods
        if pod.report and pod.report.protocol < _FIRST_PROTOCOL_WITH_LIMITS
    }
    if _is_narrowed(state, name):
        older &= {state.current.name}
    pods = _judged(state, slo, name)
    theirs = replace(pods, pods=_pods_of(state, f"({'|'.join(sorted(older))})")) if older else None
    query, hint = percent_over(latency, limit, pods, theirs), ""
    if state.current.name in older and limit not in latency.buckets:
        # Only a candidate that is surely over the limit fails, and only one surely within passes.
        at_most = percent_over(latency, limit, pods, theirs, at_most=True)
        query = f"{query} > {most} or {at_most} <= {most}"
        hint = f" (the candidate's image counts exactly only at {latency.buckets} s)"
    return _Guard(name, query, None, most, f"took over {limit:g} s", hint)


def _error_guard(state: State, slo: Slo) -> _Guard:
    name, candidate = "slo.maxErrorPercent", state.current.name
    pods = _judged(state, slo, name)
    if state.stable and state.stable.name != candidate:
        tested, baseline = _pods_of(state, candidate), _pods_of(state, state.stable.name)
    else:  # Only under the Restart control do these both exist.
        tested, baseline = (_pods_of(state, candidate, it) for it in ("spec-.*", "[^s][^r].*"))
    sides = replace(pods, pods=tested), replace(pods, pods=baseline)
    query = percent_lost(pods, *sides, stock=state.spec.bundle.runtime.is_stock)
    counts = "failed, or were refused or abandoned beyond the baseline's share"
    return _Guard(name, query, None, slo.max_error_percent, counts)


def _judge(guard: _Guard, reading: QueryResult, before: CheckStatus | None) -> CheckStatus:
    value = reading.value
    if value is not None and guard.is_slo:
        value = max(0.0, round(value, _DIGITS))
    status = CheckStatus(
        name=guard.name,
        state=CheckState.UNAVAILABLE,
        message=f"{reading.problem}{guard.hint}, for the query {guard.query[:_QUOTED_CHARACTERS]}",
        time=reading.time,
        value=value,
        breaches=before.breaches if before else 0,
        candidate_only=before.candidate_only if before else None,
    )
    if value is None:
        return status
    bound = _crossed(guard, value)
    is_first = guard.is_slo and status.candidate_only is None
    if is_first:
        status = status.replace(candidate_only=bound is not None)
    found = f"{value:g}% of requests {guard.counts}, which" if guard.is_slo else f"{value:g}"
    if bound is None:
        return status.replace(state=CheckState.MET, message=f"{found} is in bounds", breaches=0)
    return status.replace(
        state=CheckState.BREACHED,
        message=f"{found} is {'above' if value > bound else 'below'} {bound:g}",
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

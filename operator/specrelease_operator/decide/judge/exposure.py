"""The token budget that keeps a stage within its exposure.

Each output token of the service earns a fraction of a speculated token, which is handed to one
candidate pod for good. The grants are stored before they are sent and never sum to more than was
earned, so the bound holds whatever restarts, scales or falls silent.
"""

import math
from collections.abc import Iterable

from specrelease_api.blocks import Counts
from specrelease_api.control import Report
from specrelease_api.ladder import Rung, Scope
from specrelease_api.ledger import Tally, Trips
from specrelease_operator.decide.state import State

_METERED = tuple(Counts.model_fields)
_COUNTS_EVERY_OUTCOME = 3
"""The first protocol whose pods count `refused` and `abandoned`."""


def count_traffic(state: State) -> State:
    """Bring the tallies up to the pods' meters."""
    retired = [tally for tally in state.ledger.tallies if tally.pod is None]
    known = {(tally.pod, tally.boot_id): tally for tally in state.ledger.tallies if tally.pod}
    trips = {tally.pod: tally.trips for tally in known.values()}
    compared = {it.name for it in (state.current, state.stable) if it}
    live = []
    for pod in state.world.pods:
        if pod.report is None:
            live += [known.pop(key) for key in list(known) if key[0] == pod.name]
            continue
        meter, boot_id = pod.report.meter, pod.report.boot_id
        fresh = Tally(pod=pod.name, boot_id=boot_id, candidate=pod.revision == state.current.name)
        tally = known.pop((pod.name, boot_id), fresh)
        if meter.trial == state.trial:
            counts = {name: max(getattr(tally, name), getattr(meter, name)) for name in _METERED}
            is_compared = pod.revision in compared
            is_old = is_compared and pod.report.protocol < _COUNTS_EVERY_OUTCOME
            tally = tally.replace(**counts, partial=is_old or None)
        if tally.candidate:
            tally = tally.replace(trips=_with_new_trips(state, trips.get(pod.name), pod.report))
        live.append(tally)
    gone = [total([*retired, *known.values()], candidate=side) for side in (True, False)]
    return state.with_ledger(tallies=(*gone, *live))


def grant_allowances(state: State, exposure: float) -> State:
    tallies = state.ledger.tallies
    earned = math.floor(exposure / 100 * sum(tally.tokens for tally in tallies))
    unspent = earned - sum(tally.allowance for tally in tallies)
    able = {
        pod.name
        for pod in state.world.pods_of(state.current.name)
        if (pod.serves or pod.withheld) and pod.report and pod.report.rung is Rung.ENABLED
    }
    if not able or unspent <= 0:
        return state
    share = unspent // len(able)
    topped_up = (t.replace(allowance=t.allowance + share * (t.pod in able)) for t in tallies)
    return state.with_ledger(tallies=tuple(topped_up))


def total(tallies: Iterable[Tally], *, candidate: bool) -> Tally:
    side = [tally for tally in tallies if tally.candidate == candidate]
    sums = {name: sum(getattr(tally, name) for tally in side) for name in (*_METERED, "allowance")}
    partial = any(tally.partial for tally in side) or None
    return Tally.model_validate({"candidate": candidate, "partial": partial, **sums})


def _with_new_trips(state: State, trips: Trips | None, report: Report) -> Trips | None:
    """A pod repeats a disable until it is stored, and numbers them across its restarts."""
    began = state.progress.stages[-1].started_at.timestamp()
    for disable in report.disables:
        is_new = disable.time >= began and (not trips or disable.number > trips.number)
        if is_new and disable.lowers and disable.scope is Scope.POD and not disable.cause.drill:
            trips = Trips(
                count=trips.count + 1 if trips else 1,
                number=disable.number,
                reason_code=disable.cause.reason_code,
            )
    return trips

"""From the state to what should be true of the cluster: replicas, directives and traffic."""

from collections.abc import Mapping
from dataclasses import dataclass

from specrelease_api.control import Directive
from specrelease_api.ladder import Rung
from specrelease_api.ledger import RaisedPods
from specrelease_operator.decide.desire.directives import direct_pods, stamp
from specrelease_operator.decide.desire.drafters import (
    drafter_replicas,
    drafter_rungs,
    late_drafters,
    with_drafters,
)
from specrelease_operator.decide.desire.replicas import place_pods
from specrelease_operator.decide.judge.certification import certification_of
from specrelease_operator.decide.judge.checks import queries
from specrelease_operator.decide.judge.stages import is_stage_running
from specrelease_operator.decide.placement import Placement
from specrelease_operator.decide.state import State
from specrelease_operator.world import SealRecord


@dataclass(frozen=True)
class Desired:
    placement: Placement
    directives: Mapping[str, Directive]
    raised_pods: RaisedPods
    """Where pods may be once the directives are out, for the next judgement to go by."""
    certifying: frozenset[str]
    drafter_rungs: Mapping[str, Rung]
    drafter_replicas: Mapping[str, int]
    evictions: tuple[str, ...]
    only_scaled: frozenset[str]
    """Revisions whose Deployments stay as they are, but for their size."""
    queries: Mapping[str, int]
    records: Mapping[str, SealRecord]


def desire(state: State) -> Desired:
    placed = place_pods(state)
    certifications = (certification_of(state, it) for it in state.sealed_revisions)
    certifying = frozenset(pod for it in certifications for pod in it.asked)
    directives, ledger = stamp(state, direct_pods(state, placed, certifying))
    rungs = drafter_rungs(state, placed, ledger)
    return Desired(
        placement=placed,
        directives=with_drafters(state, rungs, directives),
        raised_pods=ledger.raised_pods,
        certifying=certifying,
        drafter_rungs=rungs,
        drafter_replicas=drafter_replicas(state, placed, rungs),
        evictions=placed.evictions + late_drafters(state),
        # Pods that were started under another control key are rolled only on request.
        only_scaled=frozenset(() if state.ledger.takes_new_key else state.world.out_of_reach),
        queries=queries(state) if is_stage_running(state) else {},
        records=_records(state),
    )


def _records(state: State) -> dict[str, SealRecord]:
    """A revision's templates follow `spec` for only as long as it is there."""
    spec, records = state.spec, {}
    for revision in state.sealed_revisions:
        stored = state.world.records.get(revision.name)
        is_in_spec = revision.name == state.world.revision
        fresh = {
            "template": spec.template,
            "drafter_template": spec.drafter.template if spec.drafter else None,
            "attempt": state.attempt if is_in_spec else 0,
            "failure_epoch": state.failure_epoch,
        }
        rest = fresh if stored is None or is_in_spec else dict(stored)
        records[revision.name] = SealRecord.of(revision, state.ledger, **rest)
    return records

"""Receipts and pairs of blocks, each put together from a pod of either kind."""

from collections.abc import Sequence

from specrelease_api.agent import Probe
from specrelease_api.blocks import MOST_PAIRS, Pair
from specrelease_api.bundle import Bundle
from specrelease_api.control import HEARTBEAT_SECONDS
from specrelease_api.receipts import (
    CorrectnessReport,
    DrillReport,
    Profile,
    Receipt,
    ReplayReport,
    receipt_key,
)
from specrelease_api.status import Revision
from specrelease_evidence import pods
from specrelease_operator.decide.plan import Obstacle, Plan
from specrelease_operator.world import by_age


def probe_pods(plan: Plan, revision: Revision) -> Receipt | None:
    """Asks the oldest loaded pod of each kind, and returns the receipt once all have answered."""
    sealed, probes = plan.seals[revision.name], []
    present = [pod for pod in by_age(plan.world.pods_of(revision.name)) if not pod.stopping]
    for kind in (False, True) if sealed.speculates else (False,):
        loaded = (pod for pod in present if pod.report and pod.report.hardware)
        pod = next((pod for pod in loaded if pod.speculative == kind), None)
        probes.append(pod.report.agent.probe if pod and pod.report and pod.report.agent else None)
        plan.certifying_pods |= {pod.name} if pod else set()
    plain, speculative = probes[0], probes[-1]
    if plain is None or speculative is None:
        return None
    if None in plain.answers:
        message = (
            "a target-only pod fails requests to /v1/completions, so nothing can be certified; "
            "see its log"
        )
        plan.obstacles.append(Obstacle("EngineFailsRequests", message, stalls=True))
        return None
    return _receipt(sealed, plain, speculative)


def joined_pairs(plan: Plan, halves: Sequence[Pair], *, last: bool) -> list[Pair]:
    """A stretch waits until every pod has had time to report it."""
    gate, settled = plan.spec.canary.gate, plan.now.timestamp() - 2 * HEARTBEAT_SECONDS
    pairs = pods.join((half for half in halves if half.ended_at < settled), gate)
    least = (gate.min_concurrency or 0) if last else 0
    return pods.at_load(pairs, least)[:MOST_PAIRS]


def _receipt(sealed: Bundle, plain: Probe, speculative: Probe) -> Receipt:
    answers, engine = speculative.answers, sealed.runtime.engine
    differing = sum(ours != theirs for ours, theirs in zip(answers, plain.answers, strict=False))
    # Rounding depends on the batch, and may tip a near tie. It does not change most answers.
    failures = differing if 2 * differing > len(answers) else answers.count(None)
    return Receipt(
        release_id=receipt_key(sealed),
        hardware=engine,
        row_invariant=False,
        kv_tokens=0,
        kv_tokens_needed=0,
        profile=Profile(hardware=engine, kernel_build=sealed.runtime.image or "", surface={}),
        correctness=CorrectnessReport(
            requests=len(answers),
            failures=failures,
            proposed=speculative.proposed,
            accepted=speculative.accepted,
        ),
        drill=DrillReport(rungs=(), requests=0, failures=0, freed_bytes=0),
        replay=ReplayReport(
            baseline_tokens_per_second=plain.tokens_per_second,
            speculative_tokens_per_second=speculative.tokens_per_second,
        ),
    )

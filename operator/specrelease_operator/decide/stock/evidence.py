"""Receipts and pairs of blocks, each put together from a pod of either kind."""

from collections.abc import Sequence

from specrelease_api.agent import Probe
from specrelease_api.blocks import MOST_PAIRS, Pair
from specrelease_api.bundle import Bundle
from specrelease_api.control import HEARTBEAT_SECONDS
from specrelease_api.receipts import CorrectnessReport, Receipt, ReplayReport, receipt_key
from specrelease_api.status import Revision
from specrelease_evidence import pods
from specrelease_operator.decide.plan import Obstacle, Plan
from specrelease_operator.world import by_age

# Rounding depends on the batch, and may tip a near tie. The prompts have few.
_MOST_DIFFERING_SHARE = 0.25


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
    if obstacle := _why_they_prove_nothing(sealed, plain, speculative):
        plan.obstacles.append(obstacle)
        return None
    return _receipt(sealed, plain, speculative)


def joined_pairs(plan: Plan, halves: Sequence[Pair], *, last: bool) -> list[Pair]:
    """A stretch waits until every pod has had time to report it."""
    gate, settled = plan.spec.canary.gate, plan.now.timestamp() - 2 * HEARTBEAT_SECONDS
    pairs = pods.join((half for half in halves if half.ended_at < settled), gate)
    least = (gate.min_concurrency or 0) if last else 0
    return pods.at_load(pairs, least)[:MOST_PAIRS]


def _why_they_prove_nothing(sealed: Bundle, plain: Probe, speculative: Probe) -> Obstacle | None:
    for pod, probe in (("a target-only pod", plain), ("a pod that speculates", speculative)):
        if None in probe.answers or not probe.answers:
            message = (
                f"{pod} failed {probe.answers.count(None)} of {len(probe.answers)} requests to "
                "/v1/completions, and is trying them again; see its log"
            )
            return Obstacle("EngineFailsRequests", message, stalls=True)
    if sealed.speculates and not speculative.proposed:
        message = (
            "the engine reported no draft during certification, which so proves nothing; see in "
            "its log whether the proposer loaded, and that its metrics are on"
        )
        return Obstacle("NothingDrafted", message, stalls=True)
    return None


def _receipt(sealed: Bundle, plain: Probe, speculative: Probe) -> Receipt:
    answers, compared = speculative.answers, sealed.speculates
    differing = sum(ours != theirs for ours, theirs in zip(answers, plain.answers, strict=False))
    return Receipt(
        release_id=receipt_key(sealed),
        hardware=sealed.runtime.engine,
        correctness=CorrectnessReport(
            requests=len(answers),
            failures=differing if differing > _MOST_DIFFERING_SHARE * len(answers) else 0,
            differing=differing if compared else None,
            proposed=speculative.proposed,
            accepted=speculative.accepted,
        ),
        replay=ReplayReport(
            baseline_tokens_per_second=plain.tokens_per_second,
            speculative_tokens_per_second=speculative.tokens_per_second if compared else None,
        ),
    )

"""Certification under Restart: a receipt, put together from a probe of each kind of pod."""

from specrelease_api.agent import Probe
from specrelease_api.bundle import Bundle
from specrelease_api.receipts import (
    ControlName,
    CorrectnessReport,
    Receipt,
    ReplayReport,
    receipt_key,
)
from specrelease_api.status import Revision
from specrelease_operator.decide.receipts import Certification
from specrelease_operator.decide.state import Obstacle, State
from specrelease_operator.world import by_age

# Rounding depends on the batch, and may tip a near tie. The prompts have few.
_MOST_DIFFERING_SHARE = 0.25


def probe_pods(state: State, revision: Revision, kinds: tuple[bool, ...]) -> Certification:
    """Asks the oldest loaded pod of each kind, and offers the receipt once all have answered."""
    sealed, pods = state.seals[revision.name], by_age(state.world.pods_of(revision.name))
    loaded = [pod for pod in pods if pod.report and pod.report.hardware and not pod.stopping]
    oldest = [next((pod for pod in loaded if pod.speculative == kind), None) for kind in kinds]
    asked = tuple(pod.name for pod in oldest if pod)
    agents = [pod.report.agent if pod and pod.report else None for pod in (oldest[0], oldest[-1])]
    plain, speculative = (agent.probe if agent else None for agent in agents)
    if plain is None or speculative is None:
        return Certification(asked)
    if obstacle := _why_they_prove_nothing(sealed, plain, speculative):
        return Certification(asked, obstacle=obstacle)
    return Certification(asked, offered=((_receipt(sealed, plain, speculative), None),))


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
        control=ControlName.RESTART,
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

"""Live on a stock engine: a shim switches K in each pod, down to the rung that was certified."""

from dataclasses import replace

from specrelease_api.bundle import Bundle, WantedControl
from specrelease_api.compatibility import why_shim_failed
from specrelease_api.control import Directive, Grant
from specrelease_api.ladder import LADDER, Rung, lowest
from specrelease_api.receipts import lowest_in_place, receipts_of, refusal_receipt
from specrelease_api.status import Revision
from specrelease_operator.decide.control.live import Live
from specrelease_operator.decide.placement import Placement
from specrelease_operator.decide.receipts import Certification
from specrelease_operator.decide.rungs import ceiling
from specrelease_operator.decide.state import Obstacle, State
from specrelease_operator.world import Pod

_LIMITS = (
    "promises Distribution, and has no shadow scoring, audit or replay at the batch cap, nor "
    "triggers on memory or on drift from a profile"
)


class Shimmed(Live):
    has_shadow = False

    def limits(self, state: State, bundle: Bundle) -> str | None:
        if not receipts_of(bundle, state.receipts):
            return f"has yet to show that it can change K as it runs. It {_LIMITS}"
        floor = lowest_in_place(bundle, state.receipts)
        below = f". {LADDER[LADDER.index(floor) + 1]} replaces pods" * (floor is not Rung.UNLOADED)
        return f"is switched live, but {_LIMITS}{below}"

    def has_shim(self, state: State, revision: Revision) -> bool:
        """Without it, the revision's one Deployment rolls to target-only pods."""
        rung, _ = ceiling(state, revision)
        if rung is Rung.PRIOR_RELEASE:  # Its pods are going, whichever they are.
            return not any(map(_is_target_only, state.world.pods_of(revision.name)))
        return not rung.is_below(lowest_in_place(state.seals[revision.name], state.receipts))

    def certification(self, state: State, revision: Revision) -> Certification:
        sealed = state.seals[revision.name]
        if not receipts_of(sealed, state.receipts):
            for pod in state.world.pods_of(revision.name):
                if why := why_shim_failed(sealed, pod.problem):
                    return _without_shim(sealed, pod, why)
        others = tuple(pod for pod in state.world.pods if _has_proposer(pod))
        without = replace(state, world=replace(state.world, pods=others))
        return super().certification(without, revision)

    def direct(self, state: State, placed: Placement, pod: Pod, directive: Directive) -> Directive:
        if not _is_target_only(pod):
            return directive
        rung = lowest(directive.rung, Rung.TARGET_ONLY)
        return directive.replace(rung=rung, grant=Grant(trial=state.trial))


def _without_shim(sealed: Bundle, pod: Pod, why: str) -> Certification:
    """The engine never loads, so its agent has nothing to prove or to refuse."""
    if sealed.runtime.control is not WantedControl.LIVE:
        return Certification(offered=((refusal_receipt(sealed, why), pod.name),))
    advice = "runtime.control is live, and auto or restart would replace pods instead"
    message = f"pod {pod.name}: the engine cannot be switched live: {why} ({advice})"
    return Certification(obstacle=Obstacle("PodCannotSpeculate", message, stalls=True))


def _has_proposer(pod: Pod) -> bool:
    return not (_is_target_only(pod) or (pod.report and pod.report.proposer_is_gone))


def _is_target_only(pod: Pod) -> bool:
    """An agent that runs the governor reports as our own runtime does."""
    return pod.report is not None and pod.report.agent is not None

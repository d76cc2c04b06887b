"""A revision's remote drafters: up the ladder before its pods, and down it after them."""

from specrelease_api.control import Directive, Seen
from specrelease_api.drafter import DRAFTER_PORT, Address, Drafters
from specrelease_api.ladder import Rung, highest, lowest
from specrelease_api.ledger import ReleaseLedger
from specrelease_operator.decide.placement import Placement
from specrelease_operator.decide.rungs import ceiling, rung_of
from specrelease_operator.decide.state import State
from specrelease_operator.world import Pod, by_age


def drafter_rungs(state: State, placed: Placement, ledger: ReleaseLedger) -> dict[str, Rung]:
    """By revision. A drafter answers at TARGET_ONLY, which is its highest."""
    rungs = {}
    for revision in state.sealed_revisions:
        if state.seals[revision.name].drafts_remotely:
            has_pods = placed.replicas.get(revision.name) and not revision.faults
            allowed = ceiling(state, revision)[0] if has_pods else Rung.UNLOADED
            in_use = (rung_of(pod, ledger) for pod in state.world.pods_of(revision.name))
            rungs[revision.name] = lowest(
                Rung.TARGET_ONLY, highest(Rung.UNLOADED, allowed, *in_use)
            )
    return rungs


def drafter_replicas(state: State, placed: Placement, rungs: dict[str, Rung]) -> dict[str, int]:
    """At UNLOADED there are none, so that their devices are free."""
    replicas = state.spec.drafter.replicas if state.spec.drafter else 1
    placed_rungs = ((name, rung) for name, rung in rungs.items() if name in placed.replicas)
    return {name: 0 if rung is Rung.UNLOADED else replicas for name, rung in placed_rungs}


def with_drafters(
    state: State, rungs: dict[str, Rung], directives: dict[str, Directive]
) -> dict[str, Directive]:
    """With the drafters' own, and with their addresses in those of the pods that they draft for."""
    for name, rung in rungs.items():
        directives = directives | _introduce(state, name, directives)
        for pod in state.world.drafters_of(name):
            if report := pod.report:
                directives[pod.name] = Directive(
                    release_id=state.revisions[name].release_id or "",
                    rung=rung,
                    seen=Seen(boot_id=report.boot_id, disable_count=report.disable_count),
                    drafters=Drafters(),
                )
    return directives


def late_drafters(state: State) -> tuple[str, ...]:
    """On the way to any rung below PROPOSER_QUIESCED, scaling to zero deletes them."""
    deadline = state.spec.rollout.rung_deadline_seconds
    return tuple(
        pod.name
        for name, descent in state.ledger.descents.items()
        if descent.goal is Rung.PROPOSER_QUIESCED and not descent.finished and name in state.seals
        for pod in state.world.drafters_of(name)
        if pod.drafter_rung is Rung.TARGET_ONLY and not pod.stopping
        if min(state.seconds_since(descent.stepped_at), pod.dialled_seconds) > deadline
    )


def is_drafting(pod: Pod) -> bool:
    return pod.serves and pod.report is not None and pod.report.rung is Rung.TARGET_ONLY


def _introduce(
    state: State, revision: str, directives: dict[str, Directive]
) -> dict[str, Directive]:
    """The pods are dealt out among the drafters. With none, no pod is raised or certifies."""
    drafters, introduced = state.world.drafters_of(revision), {}
    serving = [it for it in drafters if is_drafting(it)]
    # One that only the operator cannot hear, as when it has just started, keeps its targets.
    listed = serving + [it for it in drafters if it.serves and it.report is None]
    addresses = [Address(host=it.address, port=DRAFTER_PORT) for it in by_age(listed)]
    for place, pod in enumerate(by_age(state.world.pods_of(revision))):
        if not (pod.report and (directive := directives.get(pod.name))):
            continue
        first = place % max(len(addresses), 1)
        dealt = (*addresses[first:], *addresses[:first])
        directive = directive.replace(drafters=Drafters(addresses=dealt))
        if not serving:
            directive = directive.replace(
                rung=lowest(directive.rung, pod.report.rung), certify=None
            )
        introduced[pod.name] = directive
    return introduced

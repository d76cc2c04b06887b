"""Pods that were started under another control key are reported, and rolled only on request."""

from specrelease_api.names import RETRY
from specrelease_operator.decide.plan import Obstacle, Plan


def out_of_reach(plan: Plan) -> list[str]:
    """The revisions that have such pods."""
    deployments = plan.world.deployments.items()
    return sorted(name for name, it in deployments if it.has_other_key and it.replicas)


def guard_the_key(plan: Plan) -> None:
    if not (revisions := out_of_reach(plan)):
        plan.progress = plan.progress.replace(takes_new_key=None)
    elif not plan.progress.takes_new_key:
        plan.only_scaled.update(revisions)
        message = (
            f"the pods of revision {', '.join(revisions)} have another control key, so they serve "
            "but cannot be directed; restore the operator's key, or have them replaced with "
            f"{RETRY}={plan.attempt}"
        )
        plan.obstacles.append(Obstacle("ControlKeyMismatch", message, stalls=True))

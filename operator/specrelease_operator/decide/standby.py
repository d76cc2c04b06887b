"""The prior release's pods, kept for a while after a promotion so that a rollback is quick."""

from specrelease_operator.decide.plan import Plan


def standby_pods(plan: Plan, wanted: dict[str, int]) -> dict[str, int]:
    """They are outside the Service and the surge, and yield to any pod that needs their place."""
    world, line, seconds = plan.world, plan.line, plan.spec.rollout.keep_prior_seconds
    if len(line) < 2 or len(wanted) > 1 or (since := line[0].took_over_at) is None:
        return {}
    stable = line[0]
    if (prior := next((it for it in line if it.release_id != stable.release_id), None)) is None:
        return {}
    is_over = plan.seconds_since(since) >= seconds
    if is_over or world.lacks_room(stable.name):
        return {}
    pods = min(world.replicas_of(prior.name), plan.spec.replicas)
    return {prior.name: pods} if pods else {}

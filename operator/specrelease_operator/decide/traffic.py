"""The candidate's exact share of requests, where the release names an HTTPRoute.

The release's Service then selects the stable revision alone, and a second one the candidate.
With no split the second selects what the first does, so no weight ever leads to an empty Service.
"""

from specrelease_api.status import RouteStatus
from specrelease_operator.decide.plan import Obstacle, Plan
from specrelease_operator.world import Split


def wanted_split(plan: Plan, pods: dict[str, int]) -> Split | None:
    """`pods` is what each revision should end up with."""
    stages, candidate = plan.progress.stages, plan.current.name
    if not plan.spec.service.http_route or len(pods) < 2 or not stages:
        return None
    percent = stages[-1].intended_weight
    stage = next((it for it in plan.spec.canary.stages if it.name == stages[-1].name), None)
    if stage is None or stage.weight is None:
        one_pod = 100 / sum(pods.values())
        percent = max(min(percent, 100 - one_pod), one_pod)
    # Pods that are still starting must not leave their share to the ready ones.
    percent = min(percent, 100 * plan.world.serving(candidate) / plan.spec.replicas)
    return Split(candidate, round(percent, 2)) if percent else None


def route_status(plan: Plan) -> RouteStatus | None:
    """A route that `spec` has stopped naming stays here until our backend is out of it."""
    route = plan.world.route
    if route is None:
        return None
    if route.name != plan.spec.service.http_route:
        return RouteStatus(name=route.name, weight=route.percent) if route.has_candidate else None
    problem = route.problem
    if not problem and plan.split and plan.split.percent < route.least_percent:
        problem = "it shares a rule with other backends, and our weight there is too small to split"
    if problem:
        message = f"HTTPRoute {route.name}: {problem}"
        plan.obstacles.append(Obstacle("RouteUnusable", message, stalls=True))
    return RouteStatus(name=route.name, weight=route.percent)

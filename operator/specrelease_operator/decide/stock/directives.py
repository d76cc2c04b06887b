"""A stock engine's directives: those of any pod, as its kind must read them."""

from specrelease_api.control import Directive, Grant, Mode
from specrelease_api.ladder import Rung, lowest
from specrelease_operator.decide.plan import Plan
from specrelease_operator.world import Pod


def for_its_kind(plan: Plan, pod: Pod, directive: Directive) -> Directive:
    if not plan.seals[pod.revision].runtime.is_stock:
        return directive
    return _speculating(plan, pod, directive) if pod.speculative else _target_only(directive)


def _target_only(directive: Directive) -> Directive:
    """In mode Blocks it measures the baseline. Only pods as they would serve are timed."""
    grant = directive.grant
    timed = grant.timed and grant.mode not in (Mode.BLOCKS, Mode.SHADOW)
    rung = lowest(directive.rung, Rung.TARGET_ONLY)
    return directive.replace(rung=rung, grant=grant.replace(timed=timed))


def _speculating(plan: Plan, pod: Pod, directive: Directive) -> Directive:
    grant = directive.grant
    is_held = grant.mode is not Mode.ON or directive.rung is not Rung.ENABLED
    if is_held and pod.revision in plan.carrying and pod.serves and not pod.withheld:
        # No other pod can take its requests yet. It leaves when its Deployment shrinks.
        return directive.replace(rung=Rung.ENABLED, grant=Grant(mode=Mode.ON, trial=plan.trial))
    if grant.mode is not Mode.BLOCKS:
        return directive
    seconds = max(plan.seconds_since(plan.progress.stages[-1].started_at), 1)
    tokens = sum(tally.tokens for tally in plan.progress.tallies)
    pace = tokens / seconds / max(sum(other.serves for other in plan.world.pods), 1)
    return directive.replace(grant=grant.replace(pod_tokens_per_second=round(pace, 2)))

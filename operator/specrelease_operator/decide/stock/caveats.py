"""What status says of a stock engine: all that is weaker than on our own runtime."""

from specrelease_operator.decide.plan import Plan

_WEAKER = (
    "cannot change K while it runs. A rollback goes on speculating until target-only pods have "
    "started and open streams have ended. The baseline is other pods, exposure holds only on "
    "average, and the promise is Distribution. There is no shadow scoring, audit, rollback drill, "
    "replay at the batch cap or holdback, and spec.triggers is not armed"
)


def caveats(plan: Plan) -> str | None:
    revisions = (it for it in (plan.current, plan.stable) if it and it.name in plan.seals)
    runtimes = (plan.spec.bundle.runtime, *(plan.seals[it.name].runtime for it in revisions))
    return next((f"{it.engine} {_WEAKER}" for it in runtimes if it.is_stock), None)

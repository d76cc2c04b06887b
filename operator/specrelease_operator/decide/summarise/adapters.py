"""Acceptance by adapter, over the pods of the revision in `spec`."""

from collections import Counter

from specrelease_api.adapters import LOADED_LATER, NO_ADAPTER, AdapterStatus
from specrelease_operator.decide.state import State


def acceptance_by_adapter(state: State) -> tuple[AdapterStatus, ...] | None:
    """In whole percents and with no counts, so that steady traffic leaves status alone."""
    if (adapters := state.spec.bundle.adapters) is None:
        return None
    drafted: Counter[str] = Counter()
    accepted: Counter[str] = Counter()
    for pod in state.world.pods_of(state.current.name):
        for it in pod.report.adapters if pod.report else ():
            drafted[it.name] += it.drafted
            accepted[it.name] += it.accepted
    names = (NO_ADAPTER, *(it.name for it in adapters.lora or ()), LOADED_LATER)
    lines = (
        AdapterStatus(name=name, acceptance_percent=round(100 * accepted[name] / drafted[name]))
        for name in names
        if drafted[name]
    )
    return tuple(lines) or None

"""Which pods an object selects, and what becomes of that when a pod loses labels."""

from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL, RUNTIME_CONTAINER
from specrelease_api.wire import Json, within
from specrelease_cli.importing.remarks import Remarks

_PLACEMENT = ("affinity", "topologySpreadConstraints")


def matches(selector: Json, labels: Json) -> bool:
    def holds(rule: Json) -> bool:
        key, values = str(rule.get("key")), rule.get("values")
        is_in = labels.get(key) in values if values and isinstance(values, list) else key in labels
        return is_in == (rule.get("operator") in ("In", "Exists"))

    has_all = all(labels.get(k) == it for k, it in within(selector, "matchLabels").items())
    return has_all and all(map(holds, listed(selector, "matchExpressions")))


def selector_of(item: Json) -> Json | None:
    """As a label selector, also where it is written as a plain map."""
    spec = within(item, "spec")
    selector = spec.get("selector", spec.get("podSelector"))
    if not isinstance(selector, dict):
        return None
    if selector.keys() <= {"matchLabels", "matchExpressions"}:
        return selector if selector or item.get("kind") != "Service" else None
    return {"matchLabels": selector}


def selects(item: Json, labels: Json) -> bool:
    return (selector := selector_of(item)) is not None and matches(selector, labels)


def listed(document: Json, key: str) -> list[Json]:
    items = document.get(key)
    return [it for it in items if isinstance(it, dict)] if isinstance(items, list) else []


def placed_by_release(pod: Json, labels: Json, kept: Json, name: str, remarks: Remarks) -> Json:
    """The pod's spec. A rule about its own pods must not go on meaning the old ones."""

    def repointed(part: object) -> object:
        if isinstance(part, list):
            return [repointed(it) for it in part]
        if not isinstance(part, dict):
            return part
        selector = within(part, "labelSelector")
        if matches(selector, labels) and not matches(selector, kept):
            ours = {RELEASE_LABEL: name, COMPONENT_LABEL: RUNTIME_CONTAINER}
            return part | {"labelSelector": {"matchLabels": ours}}
        return {key: repointed(it) for key, it in part.items()}

    rules = {key: repointed(pod[key]) for key in _PLACEMENT if key in pod}
    for key in (key for key, it in rules.items() if it != pod[key]):
        remarks.note(key, "where it selected the old pods, it selects the release's serving pods")
    return pod | rules

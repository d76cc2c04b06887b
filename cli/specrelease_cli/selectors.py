"""Which pods an object selects."""

from specrelease_api.wire import Json, within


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

"""What becomes of a pod's affinity and spread when it loses labels."""

from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL, RUNTIME_CONTAINER
from specrelease_api.wire import Json, within
from specrelease_cli.importing.remarks import Remarks
from specrelease_cli.selectors import matches

_PLACEMENT = ("affinity", "topologySpreadConstraints")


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

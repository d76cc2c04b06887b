"""What the API server would refuse in a pod's settings, which a release stores unchecked."""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from kubernetes.client import V1PodSpec
from kubernetes.utils import parse_quantity
from pydantic import ValidationError

from specrelease_api.names import RUNTIME_CONTAINER
from specrelease_api.release import PodSpec, only_sizes_ours
from specrelease_api.wire import Json

Path = tuple[str | int, ...]
Findings = Iterator[tuple[Path, str]]

_QUANTITY = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d{1,3})?", re.ASCII)
_OPEN_MAPS = {
    *("annotations", "labels", "limits", "matchLabels", "nodeSelector", "options", "overhead"),
    *("requests", "userAnnotations", "volumeAttributes"),
}
_amount: Callable[[str], Decimal] = parse_quantity


def pod_findings(pod: PodSpec) -> Findings:
    written: Json = {"containers": []} | pod.to_json()
    yield from shape_findings(written)
    for path, value in _walk(written, ()):
        if _holds_a_quantity(path) and (fault := _quantity_fault(value)):
            yield path, fault
        elif path[-1] == "resources" and isinstance(value, dict):
            yield from _requests_past_limits(path, value)
        elif "_" in str(path[-1]) and _OPEN_MAPS.isdisjoint(path):
            yield path, "unknown field"  # The client's models take Python's spelling too.
    yield from _not_theirs_to_set(written)


def _not_theirs_to_set(written: Json) -> Findings:
    for index, container in enumerate(written["containers"]):
        if container["name"] == RUNTIME_CONTAINER:
            for field in sorted(container.keys() & {"args", "command", "image"}):
                yield ("containers", index, field), "comes from the bundle, and cannot be set here"
        elif "image" not in container and not only_sizes_ours(container):
            yield ("containers", index, "name"), f"name it {RUNTIME_CONTAINER}, or give it an image"
    for kind in ("containers", "initContainers"):
        for index, container in enumerate(written.get(kind, ())):
            for field in sorted(container.keys() - {"name", "resources"}):
                if only_sizes_ours(container):
                    yield (kind, index, field), "only the resources of this container can be set"


def resource_findings(resources: Json) -> Findings:
    pod = PodSpec.model_validate(
        {"containers": [{"name": RUNTIME_CONTAINER, "resources": resources}]}
    )
    return ((path[2:], why) for path, why in pod_findings(pod))


def shape_findings(written: Json) -> Findings:
    try:
        V1PodSpec.model_validate(written)
    except ValidationError as failure:
        for error in failure.errors():
            path, given = error["loc"], error["input"]
            if error["type"] == "extra_forbidden":
                yield path, "unknown field"
            elif error["type"] == "missing":
                yield path, "is required"
            elif path[-2:] == ("port", "int"):  # Each branch of the union has an error.
                yield path[:-1], f"should be a port's number or name, not {given!r:.80}"
            elif not (_holds_a_quantity(path) or path[-2:] == ("port", "str") or given is None):
                yield path, _type_fault(error["type"], error["msg"], given)


def empty_items(written: Json) -> Findings:
    return ((path, "is empty") for path, value in _walk(written, ()) if value is None)


def _type_fault(kind: str, message: str, given: object) -> str:
    if kind in ("model_type", "dict_type"):
        return f"should be a mapping, not {given!r:.80}"
    advice = (
        "; put it in quotes" if kind == "string_type" and isinstance(given, int | float) else ""
    )
    return f"{message.removeprefix('Input ')}, not {given!r:.80}{advice}"


def _walk(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*path, key), value
            yield from _walk(value, (*path, key))


def _holds_a_quantity(path: Path) -> bool:
    """The client's models call these strings, but the API server takes numbers too."""
    match path:
        case (*_, "resources", "limits" | "requests", str()) | ("overhead", str()):
            return True
        case (*_, "emptyDir", "sizeLimit") | (*_, "resourceFieldRef", "divisor"):
            return True
    return False


def _quantity_fault(value: object) -> str | None:
    if not _QUANTITY.fullmatch(text := str(value).strip()):
        return f"{value!r:.80} is not a quantity, such as 500m, 2, 2G or 2Gi"
    return f"cannot be negative, as {value!r:.80} is" if _amount(text) < 0 else None


def _requests_past_limits(path: Path, resources: Json) -> Findings:
    requests, limits = resources.get("requests"), resources.get("limits")
    if not (isinstance(requests, dict) and isinstance(limits, dict)):
        return
    for name in requests:
        request, limit = (str(it.get(name)).strip() for it in (requests, limits))
        sound = not (_quantity_fault(request) or _quantity_fault(limit))
        if sound and _amount(request) > _amount(limit):
            yield (*path, "requests", name), f"{request} is more than its limit, {limit}"

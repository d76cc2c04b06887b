"""A Service that was there before the release, and that its owner has labelled for it.

It stays theirs, and outlives the release. Only where it leads is ours to set.
"""

from specrelease_api.names import RELEASE_LABEL
from specrelease_api.wire import Json


def leads_to_release(service: Json) -> bool:
    selector, labels = service["spec"].get("selector", {}), service["metadata"]["labels"]
    return bool(selector.get(RELEASE_LABEL) == labels[RELEASE_LABEL])


def redirected(service: Json, wanted: Json) -> Json | None:
    """The Service, leading where `wanted` does. None if it lacks that port.

    Its ports keep their names: proxies match endpoints to them by name, and not in one step.
    """
    (ours,), ports = wanted["spec"]["ports"], service["spec"].get("ports", [])
    if ours["port"] not in [port["port"] for port in ports]:
        return None
    target = {"targetPort": ours["targetPort"]}
    ports = [port | target if port["port"] == ours["port"] else port for port in ports]
    changes = {"selector": wanted["spec"]["selector"], "ports": ports}
    return service | {"spec": service["spec"] | changes}


def as_patch(service: Json, changed: Json) -> Json:
    """The operator may patch a Service, but not replace one."""
    selector = dict.fromkeys(service["spec"].get("selector", {})) | changed["spec"]["selector"]
    return {
        "metadata": {"resourceVersion": service["metadata"]["resourceVersion"]},
        "spec": {"selector": selector, "ports": changed["spec"]["ports"]},
    }

"""The release's Services. The first may have been there before it, and labelled for it.

That one stays its owner's, and outlives the release. Only where it leads is ours to set.
"""

from specrelease_api.names import RELEASE_LABEL, WRITTEN_SELECTOR
from specrelease_api.wire import Json, within
from specrelease_operator.cluster import Kind, Namespace, about, key_of, refusal_of
from specrelease_operator.traffic.interface import Course, Led
from specrelease_operator.traffic.loans import Notes

KIND, NOTES = Kind.Service, Notes(WRITTEN_SELECTOR)


async def lead(course: Course) -> Led:
    first = _redirect(course.adopted, course) if course.adopted else course.ensure(course.service)
    answers = [await first, await course.ensure(course.candidate) if course.candidate else None]
    refusals = tuple(filter(None, answers))
    return Led(refusals, holds_pods=bool(refusals) and course.is_moving)


async def _redirect(service: Json, course: Course) -> str | None:
    """Its owner's pods keep the traffic until ours can take all of it."""
    if (changed := redirected(service, course.service)) is None:
        return about(service, lacks_port(course.settings.port))
    if changed == service or not (leads_to_release(service) or course.can_take_over):
        return None
    if not leads_to_release(service):
        port = next(it for it in service["spec"]["ports"] if it["port"] == course.settings.port)
        note = {"selector": service["spec"].get("selector", {}), "port": port}
        changed = NOTES.put(changed, course.release["metadata"]["name"], note)
    write = course.namespace.merge(Kind.Service, key_of(service)[1], _as_patch(service, changed))
    return await refusal_of(service, write)


async def hand_back(namespace: Namespace, item: Json, release: str) -> None:
    """A Service that has been led elsewhere since stays there."""
    note, restored = NOTES.on(item).get(release, {}), NOTES.put(item, release, None)
    port, selected = within(note, "port"), item["spec"].get("selector", {}).get(RELEASE_LABEL)
    if selected == release and port.keys() >= {"port", "targetPort"}:
        written = {"spec": {"selector": within(note, "selector"), "ports": [port]}}
        restored = redirected(restored, written) or restored
    await namespace.merge(KIND, key_of(item)[1], _as_patch(item, restored))


def lacks_port(port: int) -> str:
    return f"it has no port {port}; set spec.service.port"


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


def _as_patch(service: Json, changed: Json) -> Json:
    """The operator may patch a Service, but not replace one."""

    def replacing(part: str, key: str) -> Json:
        return dict.fromkeys(within(service[part], key)) | within(changed[part], key)

    marks = {key: replacing("metadata", key) for key in ("labels", "annotations")}
    return {
        "metadata": {"resourceVersion": service["metadata"]["resourceVersion"]} | marks,
        "spec": {"selector": replacing("spec", "selector"), "ports": changed["spec"].get("ports")},
    }

"""The user's InferencePool, which follows the release's Service. Its picker stays theirs."""

from specrelease_api.names import RELEASE_LABEL, WRITTEN_SELECTOR
from specrelease_api.pod import HTTP_PORT
from specrelease_api.wire import Json
from specrelease_operator.cluster import ClusterError, Kind, Namespace, about
from specrelease_operator.traffic.interface import Course, Led
from specrelease_operator.traffic.loans import Notes

KIND, NOTES = Kind.InferencePool, Notes(WRITTEN_SELECTOR)
MISSING = "it does not exist in this namespace"
_OURS = ("selector", "targetPorts")


async def lead(course: Course) -> Led:
    if not (name := course.settings.inference_pool):
        return Led()
    named, labels = KIND.manifest({"name": name}), course.service["spec"]["selector"]
    try:
        if (pool := await course.namespace.get(KIND, name)) is None:
            return Led((about(named, MISSING),))
        wanted = redirected(pool, labels)
        if wanted != pool and (_leads_to(pool, labels[RELEASE_LABEL]) or course.can_take_over):
            await course.namespace.replace(wanted)
    except ClusterError as error:
        if error.is_conflict:
            raise
        return Led((about(named, error),), holds_pods=True)
    return Led()


def redirected(pool: Json, labels: Json) -> Json:
    spec, release = pool["spec"], labels[RELEASE_LABEL]
    if not _leads_to(pool, release):
        pool = NOTES.put(pool, release, {key: spec[key] for key in _OURS})
    selector = spec["selector"] | {"matchLabels": labels}
    return pool | {"spec": spec | {"selector": selector, "targetPorts": [{"number": HTTP_PORT}]}}


async def hand_back(namespace: Namespace, item: Json, release: str) -> None:
    """A pool that has been led elsewhere since stays there."""
    note = NOTES.on(item).get(release, {}) if _leads_to(item, release) else {}
    spec = item["spec"] | {key: note[key] for key in _OURS if key in note}
    await namespace.replace(NOTES.put(item, release, None) | {"spec": spec})


def _leads_to(pool: Json, release: str) -> bool:
    return bool(pool["spec"]["selector"]["matchLabels"].get(RELEASE_LABEL) == release)

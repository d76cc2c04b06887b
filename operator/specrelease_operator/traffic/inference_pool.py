"""The user's InferencePool, which follows the release's Service. Its picker stays theirs."""

from specrelease_api.names import RELEASE_LABEL
from specrelease_api.pod import HTTP_PORT
from specrelease_operator.cluster import ClusterError, Kind, about
from specrelease_operator.traffic.interface import Course, Led


async def lead(course: Course) -> Led:
    if not (name := course.settings.inference_pool):
        return Led()
    named, labels = Kind.InferencePool.manifest({"name": name}), course.service["spec"]["selector"]
    try:
        if (pool := await course.namespace.get(Kind.InferencePool, name)) is None:
            return Led((about(named, "it does not exist in this namespace"),))
        selector = pool["spec"]["selector"]
        is_ours = selector["matchLabels"].get(RELEASE_LABEL) == labels[RELEASE_LABEL]
        spec = pool["spec"] | {
            "selector": selector | {"matchLabels": labels},
            "targetPorts": [{"number": HTTP_PORT}],
        }
        if spec != pool["spec"] and (is_ours or course.can_take_over):
            await course.namespace.replace(pool | {"spec": spec})
    except ClusterError as error:
        if error.is_conflict:
            raise
        return Led((about(named, error),), holds_pods=True)
    return Led()

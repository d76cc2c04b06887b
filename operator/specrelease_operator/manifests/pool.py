"""The user's InferencePool, which follows the release's Service. Its picker stays theirs."""

from specrelease_api.names import RELEASE_LABEL
from specrelease_api.pod import HTTP_PORT
from specrelease_api.wire import Json


def leads_to(pool: Json, release: str) -> bool:
    return bool(pool["spec"]["selector"]["matchLabels"].get(RELEASE_LABEL) == release)


def redirected(pool: Json, service: Json) -> Json:
    """The pool, with the pods that the Service has."""
    selector = pool["spec"]["selector"] | {"matchLabels": service["spec"]["selector"]}
    changes = {"selector": selector, "targetPorts": [{"number": HTTP_PORT}]}
    return pool | {"spec": pool["spec"] | changes}

"""A drafter's pod: a serving pod's image, seal and control port, with another command."""

from specrelease_api.bundle import Bundle
from specrelease_api.drafter import DRAFTER, DRAFTER_COMMAND, DRAFTER_PORT
from specrelease_api.release import ReleaseSpec
from specrelease_api.wire import Json
from specrelease_operator.credentials import Credentials
from specrelease_operator.manifests.pod_template import serving_template

_GRACE_SECONDS = 5  # It has no stream to finish.


def drafter_template(
    name: str,
    spec: ReleaseSpec,
    sealed: Bundle,
    *,
    labels: Json,
    seal: str,
    credentials: Credentials,
) -> Json:
    settings = spec.drafter.template if spec.drafter else None
    if settings is None and spec.template:
        # A Service of the user's may select these labels, and a drafter answers no client.
        metadata = spec.template.metadata
        settings = spec.template.replace(metadata=metadata and metadata.replace(labels=None))
    template = serving_template(
        name,
        spec.replace(template=settings),
        sealed,
        labels=labels,
        seal=seal,
        credentials=credentials,
    )
    container = template["spec"]["containers"][0]
    container["command"] = list(DRAFTER_COMMAND)
    container["ports"].append({"name": DRAFTER, "containerPort": DRAFTER_PORT})
    template["spec"]["terminationGracePeriodSeconds"] = _GRACE_SECONDS
    return template

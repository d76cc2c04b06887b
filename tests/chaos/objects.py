"""What people and tools do to a release's objects."""

import time
from contextlib import suppress

from hack.support.kubectl import wait_for
from specrelease_api.names import API_VERSION, RELEASE_LABEL
from specrelease_api.status import ReleaseStatus
from tests.chaos.probes import OURS, UNREACHABLE

_APPS, _CORE = "/apis/apps/v1/namespaces/default", "/api/v1/namespaces/default"
_DELETABLE = (
    f"{_APPS}/controllerrevisions",
    f"{_APPS}/deployments",
    f"{_CORE}/configmaps",
    f"{_CORE}/services",
    f"{OURS}/latches",
)


def delete_one(probes, dice):
    path = dice.choice(_DELETABLE)
    items = probes.call("GET", path, labelSelector=f"{RELEASE_LABEL}={probes.release}")["items"]
    probes.call("DELETE", f"{path}/{dice.choice(items)['metadata']['name']}")


def orphan_and_make_again(probes, *, with_status):
    """Returns the status that went with the release."""
    path = f"{OURS}/speculativereleases/{probes.release}"
    uid = probes.stored()["metadata"]["uid"]
    options = {"propagationPolicy": "Orphan", "preconditions": {"uid": uid}}
    last = probes.stored()
    with suppress(*UNREACHABLE):  # It may be carried out though its answer is lost.
        last = probes.call("DELETE", path, options)
    metadata = {"name": probes.release, "annotations": last["metadata"].get("annotations", {})}
    document = {key: last[key] for key in ("apiVersion", "kind", "spec")} | {"metadata": metadata}

    def is_back():
        with suppress(*UNREACHABLE):
            probes.call("POST", f"{OURS}/speculativereleases", document)
        return "deletionTimestamp" not in probes.stored()["metadata"]

    _insist("the release to be made again", is_back)
    if with_status:
        with suppress(*UNREACHABLE):
            probes.call("PUT", f"{path}/status", probes.stored() | {"status": last["status"]})
    return ReleaseStatus.model_validate(last["status"])


def make_unreadable(probes, seconds):
    """The API server takes a year 0, which the operator cannot read."""
    cause = {"trigger": "Manual", "reasonCode": "ManualRollback", "message": ""}
    spec = {"revision": "none", "rung": "UNLOADED", "cause": cause, "time": "0000-01-01T00:00:00Z"}
    metadata = {"name": "unreadable", "labels": {RELEASE_LABEL: probes.release}}
    latch = {"apiVersion": API_VERSION, "kind": "Latch", "metadata": metadata, "spec": spec}

    def is_gone():
        with suppress(*UNREACHABLE):
            probes.call("DELETE", f"{OURS}/latches/unreadable")
        return not probes.call("GET", f"{OURS}/latches", fieldSelector="metadata.name=unreadable")[
            "items"
        ]

    try:
        probes.call("POST", f"{OURS}/latches", latch)
        time.sleep(seconds)
    finally:
        _insist("the object to go", is_gone)


def _insist(what, attempt):
    """Through whatever else is broken at the time."""

    def probe():
        with suppress(*UNREACHABLE):
            return attempt()

    wait_for(what, probe)

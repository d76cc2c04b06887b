"""CustomResourceDefinitions, generated from the models."""

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.holds import HoldSpec
from specrelease_api.log_entry import LogEntrySpec
from specrelease_api.names import GROUP, MAX_RELEASE_NAME, RELEASE_LABEL, VERSION
from specrelease_api.release import ReleaseSpec
from specrelease_api.schema import schema_of
from specrelease_api.status import Latch, ReleaseStatus
from specrelease_api.wire import DNS_LABEL, Json

_FORMER_FIELDS = {
    "progress.tallies": "array",
    "revisions.descent": "object",
    "revisions.holdback.wealth": "array",
    "revisions.raisedPods": "array",
    "revisions.recorded": "array",
    "revisions.rollbackOnceSealed": "string",
    "untoldLatches": "array",
}
"""What `migration.py` reads, with their types. The API server drops what a CRD does not name."""
_RELEASE_COLUMN = {
    "name": "Release",
    "type": "string",
    "jsonPath": ".metadata.labels." + RELEASE_LABEL.replace(".", r"\."),
}


def definitions() -> list[Json]:
    holds = _hold("Hold", "Namespaced"), _hold("ClusterHold", "Cluster")
    return [_release(), _disable_event(), _latch(), *holds, _log_entry()]


def _release() -> Json:
    spec = schema_of(ReleaseSpec)
    # A revision is the hash of the bundle as stored. If the API server filled in defaults, a
    # chart that adds one would start a canary of every release.
    _describe_defaults(spec["properties"]["bundle"])
    status = schema_of(ReleaseStatus)
    _drop_defaults(status)
    _keep_former_fields(status)
    status["properties"]["observedGeneration"]["default"] = -1
    status["default"] = {"observedGeneration": -1}
    name_rule = {
        "rule": f"size(self.metadata.name) <= {MAX_RELEASE_NAME} && "
        f"self.metadata.name.matches('{DNS_LABEL}')",
        "message": f"the name must be a DNS label of at most {MAX_RELEASE_NAME} characters "
        "that starts with a letter",
    }
    return _definition(
        kind="SpeculativeRelease",
        short_names=["specrel", "specrelease"],
        schema={
            "description": "A model service whose speculative decoding is checked, exposed in "
            "stages, promoted on evidence and disabled when it goes wrong.",
            "properties": {"spec": spec, "status": status},
            "x-kubernetes-validations": [name_rule],
        },
        columns=[
            _column("Phase", ".status.phase"),
            _column("State", ".status.state"),
            _column("Stage", ".status.stage"),
            _column("Attempt", ".status.attempt", "integer"),
            _column("Ready", '.status.conditions[?(@.type=="Ready")].status'),
            _column("Serving", ".status.serving"),
            _column("Age", ".metadata.creationTimestamp", "date"),
            _column("Message", ".status.message") | {"priority": 1},
        ],
        subresources={
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
    )


def _disable_event() -> Json:
    immutable = {"rule": "self == oldSelf", "message": "a DisableEvent cannot be changed"}
    spec = schema_of(DisableEventSpec) | {"x-kubernetes-validations": [immutable]}
    return _definition(
        kind="DisableEvent",
        short_names=["disable", "disables"],
        schema={
            "description": "An immutable record of why speculation was disabled. "
            "It outlives its release.",
            "properties": {"spec": spec},
        },
        columns=[
            _RELEASE_COLUMN,
            _column("Reason", ".spec.reasonCode"),
            _column("From", ".spec.stateBefore"),
            _column("To", ".spec.stateAfter"),
            _column("Observed", ".spec.observedValue", "number"),
            _column("Threshold", ".spec.threshold", "number"),
            _column("Age", ".spec.time", "date"),
            _column("Message", ".spec.message") | {"priority": 1},
        ],
        subresources={},
    )


def _latch() -> Json:
    spec = schema_of(Latch)
    _drop_defaults(spec)
    return _definition(
        kind="Latch",
        short_names=[],
        schema={
            "description": "Keeps a bundle that was rolled back from coming back, though its "
            "release is deleted, replaced or restored.",
            "properties": {"spec": spec},
        },
        columns=[
            _RELEASE_COLUMN,
            _column("Revision", ".spec.revision"),
            _column("State", ".spec.rung"),
            _column("Reason", ".spec.cause.reasonCode"),
            _column("Age", ".spec.time", "date"),
            _column("Message", ".spec.cause.message") | {"priority": 1},
        ],
        subresources={},
    )


def _hold(kind: str, scope: str) -> Json:
    spec = schema_of(HoldSpec)
    return _definition(
        kind=kind,
        short_names=[],
        schema={"description": spec["description"], "properties": {"spec": spec}},
        columns=[
            *(_column(it.title(), f".spec.{it}") for it in ("type", "release", "starts", "ends")),
            _column("By", ".spec.by"),
            _column("Lifted", ".spec.lifted"),
            _column("Reason", ".spec.reason"),
        ],
        subresources={},
        scope=scope,
    )


def _log_entry() -> Json:
    spec = schema_of(LogEntrySpec)
    _drop_defaults(spec)
    immutable = {"rule": "self == oldSelf", "message": "a LogEntry cannot be changed"}
    return _definition(
        kind="LogEntry",
        short_names=[],
        schema={
            "description": "An immutable entry of a release's log. It outlives its release.",
            "properties": {"spec": spec | {"x-kubernetes-validations": [immutable]}},
        },
        columns=[
            _RELEASE_COLUMN,
            *(_column(it.title(), f".spec.{it}") for it in ("time", "event", "by", "message")),
            _column("Reason", ".spec.reason") | {"priority": 1},
        ],
        subresources={},
    )


def _definition(
    kind: str,
    short_names: list[str],
    schema: Json,
    columns: list[Json],
    subresources: Json,
    scope: str = "Namespaced",
) -> Json:
    plural = {"Latch": "latches", "LogEntry": "logentries"}.get(kind, f"{kind.lower()}s")
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": {
                "kind": kind,
                "plural": plural,
                "singular": kind.lower(),
                "shortNames": short_names,
            },
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": subresources,
                    "additionalPrinterColumns": columns,
                    "schema": {
                        "openAPIV3Schema": {"type": "object", "required": ["spec"], **schema}
                    },
                }
            ],
        },
    }


def _column(name: str, path: str, type_: str = "string") -> Json:
    return {"name": name, "type": type_, "jsonPath": path}


def _children(node: Json) -> list[Json]:
    return [node["items"]] if "items" in node else list(node.get("properties", {}).values())


def _describe_defaults(node: Json) -> None:
    if not isinstance(default := node.pop("default", {}), dict):
        shown = ", ".join(default) if isinstance(default, list) else default
        node["description"] += f" Defaults to {shown}."
    for child in _children(node):
        _describe_defaults(child)


def _drop_defaults(node: Json) -> None:
    node.pop("default", None)
    for child in _children(node):
        _drop_defaults(child)


def _keep_former_fields(status: Json) -> None:
    anything = {"x-kubernetes-preserve-unknown-fields": True}
    contents: dict[str, Json] = {"array": {"items": anything}, "object": anything}
    for path, type_ in _FORMER_FIELDS.items():
        node, (*parents, name) = status, path.split(".")
        for parent in parents:
            node = node["properties"][parent]
            node = node.get("items", node)
        about = {"type": type_, "description": "Only in a status that has no `ledger`."}
        node["properties"][name] = about | contents.get(type_, {})

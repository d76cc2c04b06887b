"""A stored release as its author wrote it, without what the API server or an autoscaler added."""

import json
from typing import Any

from specrelease_api.bundle import Bundle
from specrelease_api.release import ReleaseSpec
from specrelease_api.schema import schema_of
from specrelease_api.wire import Json

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def written_spec(release: Json, pinned: Bundle) -> Json:
    """With the pins that `pinned` adds to its bundle.

    Only an apply tells a written default from a filled one: any other write is made the manager
    of both. Leaving such a default out changes nothing.
    """
    spec, managers = release["spec"], release["metadata"].get("managedFields", [])
    last = _last_applied(release)
    applied = [last, *(_fields_of(it) for it in managers if it["operation"] == "Apply")]
    written: Json = _without_defaults(spec, schema_of(ReleaseSpec), applied)
    # A write through `scale` takes the field from its managers, and may record none of its own.
    if managers and all(
        it.get("subresource") or "replicas" not in _fields_of(it) for it in managers
    ):
        written.pop("replicas", None)
        written |= {"replicas": last["replicas"]} if "replicas" in last else {}
    implied = Bundle.model_validate(spec["bundle"]).to_json()
    written["bundle"] = _with_pins(spec["bundle"], implied, pinned.to_json())
    return dict(sorted(written.items()))


def _last_applied(release: Json) -> Json:
    try:
        return dict(json.loads(release["metadata"]["annotations"][_LAST_APPLIED])["spec"])
    except (KeyError, TypeError, ValueError):
        return {}


def _fields_of(manager: Json) -> Json:
    def named(fields: Json) -> Json:
        return {key[2:]: named(inner) for key, inner in fields.items() if key.startswith("f:")}

    return named(manager.get("fieldsV1", {}).get("f:spec", {}))


def _without_defaults(value: Any, schema: Json, applied: list[Any]) -> Any:
    """`applied` holds the same place in each document that someone applied."""
    if isinstance(value, list):
        lists = [it for it in applied if isinstance(it, list) and len(it) == len(value)]
        items = schema.get("items", {})
        return [_without_defaults(v, items, [it[i] for it in lists]) for i, v in enumerate(value)]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        field = schema.get("properties", {}).get(key, {})
        given = [it[key] for it in applied if isinstance(it, dict) and key in it]
        if given or not _is_default(item, field):
            kept[key] = _without_defaults(item, field, given)
    return kept


def _is_default(value: Any, schema: Json) -> bool:
    if "default" not in schema:
        return False
    stored, default = (_without_defaults(it, schema, []) for it in (value, schema["default"]))
    return bool(stored == default)


def _with_pins(written: Json, implied: Json, pinned: Json) -> Json:
    kept = {}
    for key, value in pinned.items():
        if key in written or value != implied.get(key):
            inner = written.get(key, {}), implied.get(key, {})
            kept[key] = _with_pins(*inner, value) if isinstance(value, dict) else value
    return kept

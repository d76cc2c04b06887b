"""Whether a stored object is still what its manifest asks for."""

from typing import Any

from kubernetes.utils import parse_quantity

from specrelease_api.names import MANIFEST_DIGEST
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind


def is_up_to_date(live: Json, manifest: Json) -> bool:
    is_job = Kind[manifest["kind"]] is Kind.Job  # Its pod cannot have been edited.
    return _digest(live) == _digest(manifest) and (is_job or _is_intact(live, manifest))


def _digest(item: Json) -> object:
    return item["metadata"].get("annotations", {}).get(MANIFEST_DIGEST)


def _is_intact(live: Json, manifest: Json) -> bool:
    """What others add is theirs, unless it changes who is selected or let in."""
    have, want = live.get("spec", {}), manifest.get("spec", {})
    same_rules = len(have.get("ingress", [])) == len(want.get("ingress", []))
    same_pods = all(have.get(key) == want.get(key) for key in ("selector", "podSelector"))
    return same_rules and same_pods and covers(live, manifest)


def covers(live: Any, wanted: Any) -> bool:
    """Whether all that we set is still there, among what the API server has added."""
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(covers(live.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(live, list):
        return all(any(covers(have, item) for have in live) for item in wanted)
    # The API server leaves out empty values, and respells a quantity such as 0.5 as "500m".
    if live == wanted or (live is None and not wanted):
        return True
    try:
        return len(set(map(parse_quantity, (str(live), str(wanted))))) == 1
    except ValueError:
        return False

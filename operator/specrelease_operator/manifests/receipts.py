"""Receipts as ConfigMaps: those that the operator keeps, and those sealed with a release."""

import json
from collections.abc import Iterable

from specrelease_api.bundle import Bundle, abbreviate, digest_of
from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL
from specrelease_api.receipts import Receipt, receipt_key
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind

RECEIPT, EVIDENCE = "receipt", "evidence"
"""Values of the component label."""
_SPARE_RECEIPTS = 10
_FILE = "receipt.json"


def receipt_name(release: str, key: str, receipt: Receipt) -> str:
    return f"{release}-{RECEIPT}-{abbreviate(digest_of([key, receipt.to_json()]))}"


def receipt_data(key: str, receipt: Receipt) -> Json:
    return {
        "key": key,
        _FILE: json.dumps(receipt.to_json(), indent=2),
        "digests.json": json.dumps(receipt.digests(), indent=2),
    }


def kept_receipts(
    release: str, config_maps: Iterable[Json], checked: set[int]
) -> tuple[tuple[str, Receipt], ...]:
    """Each with its key. The name is a digest of both, so one that was altered is left out.

    That digest takes milliseconds, so the release remembers in `checked` which were sound.
    """
    kept = {}
    for item in filter(_text, config_maps):
        name, key, text = item["metadata"]["name"], _key(item), _text(item)
        if (mark := hash((name, key, text))) in checked:
            kept[mark] = key, Receipt.model_validate_json(text)
        elif (receipt := _read(text)) and name == receipt_name(release, key, receipt):
            kept[mark] = key, receipt
    checked.clear()
    checked.update(kept)
    return tuple(kept.values())


def outdated_receipts(config_maps: Iterable[Json], retained: Iterable[Bundle]) -> list[Json]:
    """Those of bundles that are no longer retained, but for the latest few."""
    receipts = [
        it for it in config_maps if it["metadata"]["labels"].get(COMPONENT_LABEL) == RECEIPT
    ]
    keys = set(map(receipt_key, retained)) if len(receipts) > _SPARE_RECEIPTS else set()
    unused = [item for item in receipts if _key(item) not in keys]
    return sorted(unused, key=lambda it: it["metadata"]["creationTimestamp"])[:-_SPARE_RECEIPTS]


def evidence_manifest(release: str, receipt: Receipt) -> Json:
    name = f"{release}-{EVIDENCE}-{abbreviate(digest_of(receipt.to_json()))}"
    metadata = {"name": name, "labels": {RELEASE_LABEL: release, COMPONENT_LABEL: EVIDENCE}}
    data = {_FILE: json.dumps(receipt.to_json(), indent=1)}
    return Kind.ConfigMap.manifest(metadata, immutable=True, data=data)


def offered_evidence(config_maps: Iterable[Json]) -> dict[str, Receipt | None]:
    """By name, with None for one that holds no receipt."""
    return {
        item["metadata"]["name"]: _read(_text(item))
        for item in config_maps
        if item["metadata"]["labels"].get(COMPONENT_LABEL) == EVIDENCE
    }


def _key(config_map: Json) -> str:
    return str(config_map.get("data", {}).get("key"))


def _text(config_map: Json) -> str:
    return str(config_map.get("data", {}).get(_FILE, ""))


def _read(text: str) -> Receipt | None:
    try:
        receipt = Receipt.model_validate_json(text)
        digest_of(receipt.to_json())  # Canonical JSON has no room for some numbers.
    except ValueError:
        return None
    return receipt

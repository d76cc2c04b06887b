"""A release that `specrelease seal` wrote, applied where it has never run."""

import json
from dataclasses import replace

import pytest

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.receipts import pin_receipt
from specrelease_api.status import Phase
from specrelease_operator.manifests.receipts import (
    evidence_manifest,
    kept_receipts,
    offered_evidence,
    receipt_data,
    receipt_name,
)
from tests.api.samples import receipt
from tests.operator.stand_in import Cluster, bundle

SEALED = Bundle.model_validate(bundle(runtime={"image": "runtime:1"}))
RECEIPT = receipt(release_id=release_id(SEALED))


class Elsewhere(Cluster):
    config_maps = ()

    def world(self):
        return replace(super().world(), evidence=offered_evidence(self.config_maps))


def apply(sealed=SEALED, measured=RECEIPT, alter=lambda text: text, **faults):
    cluster, config_map = Elsewhere(**faults), evidence_manifest("chat", measured)
    config_map["data"]["receipt.json"] = alter(config_map["data"]["receipt.json"])
    cluster.config_maps = [config_map]
    cluster.apply(pin_receipt(sealed, measured).to_json())
    assert not any(plan.desired.certifying for plan in cluster.plans)
    return cluster


def test_its_receipt_stands_in_for_certification_and_is_then_kept():
    cluster = apply()
    cluster.config_maps = ()
    assert cluster.settle().phase is Phase.CANARY
    assert {it.profile == RECEIPT.profile for it in cluster.plan.desired.directives.values()} == {
        True
    }


@pytest.mark.parametrize(
    "change",
    [('"failures": 0', '"failures": 1'), ("4096", "4097"), ("4096", "9" * 30), ("{", "[")],
)
def test_any_change_to_the_receipt_is_refused(change):
    cluster = apply(alter=lambda text: text.replace(*change, 1))
    assert (cluster.status.phase, cluster.receipts) == (Phase.REJECTED, ())
    assert cluster.condition("Compatible").reason == "EvidenceRefused"
    assert "altered" in cluster.status.message
    assert not any(plan.state.world.pods for plan in cluster.plans)


def test_the_receipt_of_another_bundle_is_refused():
    status = apply(SEALED.replace(proposer=SEALED.proposer.replace(max_depth=2))).status
    assert (status.phase, "another bundle" in status.message) == (Phase.REJECTED, True)


def test_pinning_a_failed_receipt_does_not_make_it_pass():
    status = apply(measured=RECEIPT.replace(row_invariant=False)).status
    assert (status.phase, "TokenEquality" in status.message) == (Phase.REJECTED, True)


def test_it_speculates_on_no_other_hardware():
    cluster = apply(hardware="cuda-other")
    assert "pods on cuda-other stay target-only" in cluster.status.message
    assert cluster.status.state == "TARGET_ONLY"


def test_it_waits_for_a_receipt_that_is_applied_later():
    cluster = Elsewhere()
    cluster.apply(pin_receipt(SEALED, RECEIPT).to_json())
    assert cluster.condition("Stalled").reason == "EvidenceMissing"
    cluster.config_maps = [evidence_manifest("chat", RECEIPT)]
    assert cluster.settle().phase is Phase.CANARY


def test_a_kept_receipt_counts_only_as_it_was_written():
    data = receipt_data("key", RECEIPT)
    forged = json.dumps(RECEIPT.replace(kv_tokens=1).to_json())
    variants = [data, data | {"key": "other"}, data | {"receipt.json": forged}, {}]
    metadata = {"name": receipt_name("chat", "key", RECEIPT)}
    config_maps = [{"metadata": metadata, "data": it} for it in variants]
    assert kept_receipts("chat", config_maps, set()) == (("key", RECEIPT),)

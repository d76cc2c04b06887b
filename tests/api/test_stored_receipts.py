"""A receipt counts only under its digest, so a field added to any of its parts must not show."""

from specrelease_api.bundle import digest_of
from specrelease_api.receipts import Receipt

BLOCK = {"seconds": 1.0, "tokens": 9, "requestSeconds": 2.0, "requests": 0, "errors": 0}
BLOCK |= {"tpot": {"200": 1}, "ttft": {}}
RELEASED = {
    "releaseId": "sha256:" + "0" * 64,
    "hardware": "cpu-avx2",
    "rowInvariant": True,
    "kvTokens": 1024,
    "kvTokensNeeded": 528,
    "profile": {"hardware": "cpu-avx2", "kernelBuild": "sha256:" + "1" * 64, "surface": {}},
    "correctness": {"requests": 8, "failures": 0, "proposed": 40, "accepted": 30},
    "drill": {"rungs": ["DRAINING"], "requests": 2, "failures": 0, "freedBytes": 0},
    "replay": {
        "baselineTokensPerSecond": 9.0,
        "speculativeTokensPerSecond": 18.0,
        "saturation": {
            "concurrency": 2,
            "pairs": [{"endedAt": 1.0, "speculative": BLOCK, "baseline": BLOCK}],
        },
    },
}


def test_a_receipt_of_the_released_version_keeps_its_digest():
    receipt = Receipt.model_validate(RELEASED)
    assert receipt.to_json() == RELEASED
    assert receipt.digests()["evidence.receipt"] == digest_of(RELEASED)

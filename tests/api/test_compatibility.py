from dataclasses import replace

import pytest

from specrelease_api.bundle import Bundle
from specrelease_api.compatibility import CHECKS, Facts, ModelFacts, check
from specrelease_api.ladder import LADDER
from specrelease_api.receipts import DrillReport, Profile
from tests.api.samples import BUNDLE, DIGEST, OTHER_DIGEST, receipt

MODEL = ModelFacts(
    name="org/model",
    checkpoint=DIGEST,
    config=DIGEST,
    tokenizer=DIGEST,
    vocabulary=DIGEST,
    tokens=1000,
    special_tokens={"<end>": 2},
    output_rows=1024,
    max_context=2048,
)
FITTING = Facts(MODEL, MODEL, DIGEST, receipt(), promoted_release_ids=(DIGEST,))
DRAFT = {"method": "draft", "model": "org/draft"}


def draft(**changes):
    return {"draft": replace(MODEL, **changes)}


def measured(**changes):
    return {"receipt": receipt(**changes)}


def target(**pins):
    return {"target": {"model": "org/target", **pins}}


def drill(rungs=LADDER[1:5], requests=2, failures=0):
    return DrillReport(rungs=rungs, requests=requests, failures=failures, freed_bytes=0)


CASES = [
    ("TokenizerMismatch", {}, draft(vocabulary=OTHER_DIGEST, tokens=900), "900 tokens against"),
    ("TokenizerMismatch", {}, draft(vocabulary=OTHER_DIGEST), "different IDs"),
    ("TokenizerMismatch", {}, draft(special_tokens={}), "<end>"),
    ("TokenizerMismatch", target(tokenizer=OTHER_DIGEST), {}, "target.tokenizer"),
    ("TargetUnsupported", {"runtime": {"topology": {"tp": 2}}}, {}, "tp=2"),
    ("TargetUnsupported", {}, {"target": replace(MODEL, unsupported="Mamba")}, "Mamba"),
    ("TargetUnsupported", {"runtime": {"maxContext": 4096}}, {}, "limit of 2048"),
    ("TargetUnsupported", target(checkpoint=OTHER_DIGEST), {}, "target.checkpoint"),
    ("ProposerMismatch", {}, draft(unsupported="Mamba"), "Mamba"),
    ("ProposerMismatch", {}, draft(output_rows=999), "999 of its 1000"),
    ("ProposerMismatch", {"proposer": DRAFT | {"artifact": OTHER_DIGEST}}, {}, "artifact"),
    ("ProposerMismatch", {"proposer": {"method": "ngram", "revision": "v1"}}, {}, "no revision"),
    ("SamplerUnsupported", {"verifier": {"samplerFeatures": ["beam"]}}, {}, "beam"),
    ("SamplerUnsupported", {"verifier": {"rngContract": "global"}}, {}, "global"),
    ("SamplerUnsupported", {"verifier": {"algorithm": "rejection"}}, {}, "TokenEquality"),
    ("ProfileMismatch", {"runtime": {"hardware": "tpu"}}, {}, "tpu"),
    ("ProfileMismatch", {"runtime": {"kernelBuild": OTHER_DIGEST}}, {"receipt": None}, "kernelB"),
    ("ProfileMismatch", {"evidence": {"correctnessReport": DIGEST}}, {}, "correctnessReport"),
    ("ProfileMismatch", {}, measured(row_invariant=False), "depend on the batch"),
    (
        "ProfileMismatch",
        {},
        measured(profile=Profile(hardware="gpu", kernel_build=DIGEST, surface={})),
        "measured on gpu",
    ),
    ("ReserveTooSmall", {}, measured(kv_tokens=1023), "need 1024"),
    (
        "ReserveTooSmall",
        {"runtime": {"maxContext": 1024, "maxBatch": 8, "kvCacheTokens": 1024}},
        {"receipt": None},
        "need 1064",
    ),
    ("RollbackUnproven", {}, measured(drill=drill(rungs=LADDER[1:4])), "UNLOADED"),
    ("RollbackUnproven", {}, measured(drill=drill(failures=1)), "1 of 2"),
    ("RollbackUnproven", {}, measured(drill=drill(requests=0)), "0 of 0"),
    ("RollbackUnproven", {"rollback": {"priorReleaseId": OTHER_DIGEST}}, {}, "priorReleaseId"),
]


@pytest.mark.parametrize(("reason", "written", "found", "words"), CASES)
def test_each_mismatch_has_its_own_reason_and_names_its_cause(reason, written, found, words):
    bundle = Bundle.model_validate(BUNDLE | {"proposer": DRAFT} | written)
    (fault,) = check(bundle, replace(FITTING, **found))
    assert fault.reason == reason
    assert words in fault.message


def test_all_seven_checks_can_fail():
    assert len(CHECKS) == 7
    assert {reason for reason, *_ in CASES} == CHECKS.keys()


def test_the_same_vocabulary_padded_to_another_size_fits():
    bundle = Bundle.model_validate(BUNDLE | {"proposer": DRAFT})
    assert check(bundle, replace(FITTING, **draft(output_rows=1000))) == ()

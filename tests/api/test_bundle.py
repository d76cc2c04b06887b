import hashlib

import pytest

from specrelease_api.bundle import Bundle, release_id, revision_name
from tests.api.samples import BUNDLE, DIGEST

CANONICAL = (
    '{"controller":{"policy":"adaptive"},'
    '"proposer":{"maxDepth":5,"method":"ngram","placement":"colocated"},'
    '"runtime":{"engine":"specrelease","topology":{"ep":1,"pp":1,"tp":1}},'
    '"target":{"model":"org/target","quantization":"none"},'
    '"verifier":{"algorithm":"coupled","promise":"TokenEquality",'
    '"rngContract":"per_request_counter_v1","samplerFeatures":["logit_bias","logprobs","min_p",'
    '"min_tokens","penalties","stop","temperature","top_k","top_p"]}}'
)


def test_a_release_id_is_the_hash_of_canonical_json_and_never_changes():
    expected = "sha256:" + hashlib.sha256(CANONICAL.encode()).hexdigest()
    assert release_id(Bundle.model_validate(BUNDLE)) == expected
    assert release_id(Bundle.model_validate_json(CANONICAL)) == expected


def test_the_parent_and_prior_ids_are_part_of_the_id():
    extras = ({}, {"parentReleaseId": DIGEST}, {"rollback": {"priorReleaseId": DIGEST}})
    assert len({release_id(Bundle.model_validate(BUNDLE | extra)) for extra in extras}) == 3


def test_a_revision_follows_what_was_written_but_not_its_order():
    assert revision_name(BUNDLE) == revision_name(dict(reversed(BUNDLE.items())))
    assert revision_name(BUNDLE) != revision_name(BUNDLE | {"controller": {"policy": "adaptive"}})


@pytest.mark.parametrize(
    ("proposer", "message"),
    [
        ({"method": "ngram", "quantization": "int8"}, "only method draft takes a quantization"),
        ({"method": "none", "minConfidence": 0.5}, "method none has no minConfidence"),
        ({"method": "ngram", "minConfidence": 1.5}, "less than or equal to 1"),
    ],
)
def test_a_proposer_setting_that_could_have_no_effect_is_refused(proposer, message):
    with pytest.raises(ValueError, match=message):
        Bundle.model_validate(BUNDLE | {"proposer": proposer})

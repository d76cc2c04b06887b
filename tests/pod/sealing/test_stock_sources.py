"""Adapters, volumes and buckets, from the sealing Job's answer to the init container."""

import shutil

import pytest

from hack.support.lora import write_adapter
from hack.support.tiny import write_checkpoint
from specrelease_api.bundle import Bundle, release_id
from specrelease_api.compatibility import SealResult
from specrelease_pod.agent.special_tokens import special_tokens
from specrelease_pod.agent.stage import stage
from specrelease_pod.sealing.sources import SourceError
from tests.pod.sealing.kernels import answer, seal
from tests.pod.sealing.loopback_hub import NAME, serving_a_hub

WEIGHTS = "adapter_model.safetensors"
BUCKET = {"model": "s3://bucket/model", "revision": "2026-01"}


def adapter(folder, seed=0):
    return write_adapter(folder, seed, inputs=4, outputs=4, layers=1)


def bundle(*lora, target=BUCKET, method="ngram", **runtime):
    named = [{"name": f"a{n}", "model": str(it)} for n, it in enumerate(lora)]
    parts = {"target": target, "proposer": {"method": method}}
    parts |= {"adapters": {"lora": named}} if lora else {}
    return Bundle.model_validate(parts | {"runtime": {"engine": "vllm"} | runtime})


@pytest.mark.parametrize("file", [WEIGHTS, "adapter_config.json"])
def test_a_pod_refuses_an_adapter_that_changed_and_sealing_again_gives_another_id(tmp_path, file):
    folders = [adapter(tmp_path / name, seed) for seed, name in enumerate("ab")]
    sealed = seal(bundle(*folders)).bundle
    stage(sealed, tmp_path / "pod", speculative=False)
    assert seal(sealed).bundle == sealed
    with (folders[1] / file).open("ab") as opened:
        opened.write(b" ")
    with pytest.raises(SourceError, match="an adapter has changed"):
        stage(sealed, tmp_path / "pod", speculative=False)
    assert [it.field for it in seal(sealed).faults] == ["adapters.digest"]
    assert release_id(seal(bundle(*folders)).bundle) != release_id(sealed)


def test_a_pod_fetches_the_sealed_draft_for_an_engine_that_takes_no_commit(tmp_path):
    first, second = (write_checkpoint(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    parts = {"target": {"model": str(first)}, "proposer": {"method": "draft", "model": NAME}}
    given = Bundle.model_validate(parts | {"runtime": {"engine": "tensorrt-llm"}})
    with serving_a_hub(tmp_path / "cache") as hub:
        hub.publish(first)
        sealed = seal(given).bundle
        hub.publish(second)
        stage(sealed, tmp_path / "pod", speculative=True)
    staged, *published = (
        it / "model.safetensors" for it in (tmp_path / "pod/draft", first, second)
    )
    assert [staged.read_bytes() == it.read_bytes() for it in published] == [True, False]


def test_a_folder_that_holds_no_adapter_is_named(tmp_path):
    (adapter(tmp_path / "a") / WEIGHTS).unlink()
    with pytest.raises(SourceError, match=f"a0 has no {WEIGHTS}"):
        seal(bundle(tmp_path / "a"))


def test_a_pod_gets_the_sealed_commit_of_an_adapter_after_its_branch_has_moved(tmp_path):
    first, given = adapter(tmp_path / "first"), bundle(NAME)
    with serving_a_hub(tmp_path / "cache") as hub:
        commit = hub.publish(first)
        sealed = SealResult.model_validate_json(answer(given)).in_full(given).bundle
        assert sealed.adapters.lora[0].revision == commit and WEIGHTS not in hub.sent
        hub.publish(adapter(tmp_path / "second", 1))
        stage(sealed, tmp_path / "pod", speculative=False)
        hub.failure = 503
        stage(sealed, tmp_path / "pod", speculative=False)
    assert (tmp_path / "pod/adapters/0" / WEIGHTS).read_bytes() == (first / WEIGHTS).read_bytes()


def test_hundreds_of_adapters_and_arguments_fit_in_the_job_s_answer(tmp_path):
    flags = [f"--flag-{n}=value" for n in range(400)]
    given = bundle(*[adapter(tmp_path / "a")] * 200, args=flags, command=["/start"])
    text, sealed = answer(given), seal(given).bundle
    restored = SealResult.model_validate_json(text).in_full(given).bundle
    assert restored == sealed.replace(runtime=sealed.runtime.replace(image_generation=2))
    assert len(text) < 1000


def test_the_most_commits_that_sealing_finds_fit_beside_the_longest_names():
    digest, name = "sha256:" + "0" * 64, "a" * 100
    given = bundle(*["org/a"] * 48, image=name, agentImage=name)
    pins = {"model": name, "revision": "0" * 40}
    sealed = given.replace(
        target=given.target.replace(**pins, checkpoint=digest, config=digest, tokenizer=digest),
        proposer=given.proposer.replace(**pins, artifact=digest),
        adapters=given.adapters.replace(
            digest=digest, lora=tuple(it.replace(revision="0" * 40) for it in given.adapters.lora)
        ),
    )
    assert len(SealResult(bundle=sealed).abridged(given).model_dump_json(exclude_none=True)) < 4096


def test_a_model_on_a_volume_is_sealed_by_its_bytes_whatever_revision_it_is_given(tmp_path):
    folder = write_checkpoint(tmp_path / "volume")
    sealed = seal(bundle(target={"model": str(folder), "revision": "v1"})).bundle
    stage(sealed, tmp_path / "pod", speculative=False)
    shutil.copy(write_checkpoint(tmp_path / "other", seed=1) / "model.safetensors", folder)
    with pytest.raises(SourceError, match="has changed"):
        stage(sealed, tmp_path / "pod", speculative=False)
    assert sealed.target.unchecked is None


def test_a_bucket_is_sealed_by_the_user_s_version_and_marked_as_unchecked(tmp_path):
    sealed = seal(bundle(method="mtp")).bundle
    assert sealed.target.to_json() == BUCKET | {"unchecked": True, "quantization": "none"}
    assert sealed.proposer.revision is None and seal(sealed).bundle == sealed
    stage(sealed, tmp_path, speculative=True)
    assert {"<|im_start|>", "[INST]", "<start_of_turn>"} < set(special_tokens(sealed))
    later = seal(bundle(target=BUCKET | {"revision": "2026-02"}, method="mtp")).bundle
    assert release_id(later) != release_id(sealed)

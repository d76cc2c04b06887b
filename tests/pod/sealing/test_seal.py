import json
import os
import shutil
import threading
import time

import pytest

from hack.support.hub import fetch
from hack.support.tiny import write_checkpoint, write_head
from specrelease_api.bundle import Bundle, release_id
from specrelease_api.compatibility import Facts, SealResult, check
from specrelease_pod.sealing.sources import SourceError, fetch_draft, fetch_target
from tests.pod.sealing.kernels import answer, seal

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def target(tmp_path):
    return write_checkpoint(tmp_path / "target")


@pytest.fixture
def draft(tmp_path):
    return write_checkpoint(tmp_path / "draft", seed=1)


def bundle(target, draft=None, **more):
    proposer = {"method": "draft", "model": str(draft)} if draft else {"method": "ngram"}
    return Bundle.model_validate({"target": {"model": str(target)}, "proposer": proposer} | more)


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_sealing_pins_everything_and_sealing_again_changes_nothing(target, draft):
    sealed = seal(bundle(target, draft)).bundle
    pins = [sealed.target.checkpoint, sealed.target.config, sealed.target.tokenizer]
    pins += [sealed.proposer.artifact, sealed.proposer.vocabulary, sealed.runtime.kernel_build]
    assert all(pins)
    assert release_id(seal(sealed).bundle) == release_id(sealed)
    assert (fetch_target(sealed), fetch_draft(sealed)) == (target, draft)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_file_that_changed_after_sealing_is_refused(target, file):
    sealed = seal(bundle(target)).bundle
    with (target / file).open("ab") as changed:
        changed.write(b" ")
    with pytest.raises(SourceError, match=r"has changed since it was sealed.*specrelease retry"):
        fetch_target(sealed)
    assert len(seal(sealed).faults) == 1


def test_a_draft_that_swaps_two_tokens_has_another_tokenizer(target, draft):
    def swap(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]

    edit(draft / "tokenizer.json", swap)
    assert [fault.reason for fault in seal(bundle(target, draft)).faults] == ["TokenizerMismatch"]


def test_an_architecture_that_cannot_run_is_refused_by_name(target):
    edit(target / "config.json", lambda config: config.update(architectures=["MambaForCausalLM"]))
    (fault,) = seal(bundle(target)).faults
    assert fault.reason == "TargetUnsupported"
    assert "MambaForCausalLM" in fault.message


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "only safetensors"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "cannot read tokenizer.json"),
    ],
)
def test_the_job_answers_with_why_a_model_cannot_be_read(target, damage, words):
    damage(target)
    assert words in SealResult.model_validate_json(answer(bundle(target))).unavailable


@pytest.mark.parametrize("written", [{}, {"imageGeneration": 7}])
def test_the_job_writes_its_own_generation_whatever_the_bundle_says(target, written):
    sealed = SealResult.model_validate_json(answer(bundle(target, runtime=written))).bundle
    assert sealed.runtime.image_generation == 2 and not sealed.runtime.is_first_generation
    assert bundle(target).runtime.is_first_generation


@pytest.mark.parametrize("engine", ["specrelease", "vllm", "sglang"])
def test_the_jobs_seal_passes_the_checks_that_the_operator_repeats(target, engine):
    result = SealResult.model_validate_json(answer(bundle(target, runtime={"engine": engine})))
    assert result.bundle.runtime.image_generation and not check(result.bundle, Facts())


def test_the_answer_fits_a_termination_message(target):
    wrong = "sha256:" + "0" * 64
    pinned = bundle(
        target,
        verifier={
            "samplerFeatures": ["語" * 120 + str(n) for n in range(32)],
            "rngContract": "語" * 128,
        },
        runtime={"kernelBuild": wrong, "topology": {"tp": 2, "pp": 2, "ep": 2}},
    )
    pins = dict.fromkeys(("checkpoint", "config", "tokenizer"), wrong)
    proposer = pinned.proposer.replace(vocabulary=wrong, artifact=wrong, revision="v1")
    pinned = pinned.replace(target=pinned.target.replace(**pins), proposer=proposer)
    assert len(seal(pinned).model_dump_json(exclude_none=True).encode()) > 4096
    assert len(answer(pinned)) <= 4096
    assert SealResult.model_validate_json(answer(pinned)).faults


@pytest.mark.parametrize("stops", [False, True])
def test_a_slow_volume_is_read_for_as_long_as_it_takes_and_a_stuck_one_is_given_up(target, stops):
    expected = SealResult.model_validate_json(answer(bundle(target))).bundle
    file = target / "model.safetensors"
    weights, patience, answered = file.read_bytes(), 1, threading.Event()
    file.unlink()
    os.mkfifo(file)

    def trickle():
        with file.open("wb", buffering=0) as volume:
            for index in range(0 if stops else 30):
                volume.write(weights[index : index + 1])
                time.sleep(patience / 20)
            volume.write(weights[30:])
            answered.wait(60 if stops else 0)

    threading.Thread(target=trickle, daemon=True).start()
    result = SealResult.model_validate_json(answer(bundle(target), patience))
    answered.set()
    assert "stuck" in result.unavailable if stops else result.bundle == expected


@pytest.mark.parametrize(
    ("engine", "padding", "refused"),
    [
        ("vllm", 0, False),
        ("vllm", 128, True),
        ("sglang", 128, True),
        ("llama.cpp", 128, False),
        ("llama.cpp", 129, True),
        ("specrelease", 129, False),
    ],
)
def test_other_padding_is_refused_for_the_engines_that_refuse_it(
    tmp_path, draft, engine, padding, refused
):
    rows = json.loads((draft / "config.json").read_text())["vocab_size"] + padding
    target = write_checkpoint(tmp_path / "padded", vocab_size=rows)
    faults = seal(bundle(target, draft, runtime={"engine": engine})).faults
    assert [it.reason for it in faults] == ["TokenizerMismatch"] * refused
    assert all(f"has {rows}" in it.message for it in faults)


@pytest.mark.model
def test_a_hub_model_is_pinned_to_its_commit_and_to_the_hashes_of_its_files():
    sealed = seal(bundle(REAL)).bundle
    folder = fetch_target(sealed)
    assert sealed.target.revision == folder.name
    assert seal(bundle(fetch(REAL))).bundle.target.checkpoint == sealed.target.checkpoint


def with_head(target, head, method="eagle3"):
    return seal(bundle(target, proposer={"method": method, "model": str(head)}))


@pytest.mark.parametrize("layout", ["original", "pickled", "speculators"])
def test_a_head_is_sealed_with_its_weights(tmp_path, layout):
    target = write_checkpoint(tmp_path / "target", num_hidden_layers=8)
    sealed = with_head(target, head := write_head(tmp_path / "head", target, layout)).bundle
    assert fetch_draft(sealed) == head
    write_head(head, target, layout, words=9)
    with pytest.raises(SourceError, match="has changed"):
        fetch_draft(sealed)


@pytest.mark.parametrize("layout", ["original", "speculators"])
@pytest.mark.parametrize(
    ("made_for", "config", "said"),
    [
        ({"hidden_size": 32}, {}, "made for another target: hidden_size 32, not 64"),
        ({}, {"target_hidden_size": 96}, "hidden_size 96, not 64"),
        ({"vocab_size": 300}, {}, "vocab_size 300, not 272"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [2, 9, 20]}, "[2, 9, 20], of a target with 8"),
        ({}, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": "all"}}, "list of integers"),
        ({}, {"speculators_model_type": "dflash"}, "dflash, not of EAGLE-3"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_what_differs(
    tmp_path, layout, made_for, config, said
):
    target = write_checkpoint(tmp_path / "target", num_hidden_layers=8)
    other = write_checkpoint(tmp_path / "other", **made_for)
    (fault,) = with_head(target, write_head(tmp_path / "head", other, layout, **config)).faults
    assert (fault.reason, fault.field) == ("ProposerMismatch", "proposer.model")
    assert said in fault.message


def test_a_head_and_a_draft_model_are_not_taken_for_each_other(tmp_path, draft):
    target = write_checkpoint(tmp_path / "target", num_hidden_layers=8)
    head = write_head(tmp_path / "head", target)
    assert "use method eagle3" in with_head(target, head, "draft").faults[0].message
    assert "not of EAGLE-3" in with_head(target, draft).faults[0].message
    (fault,) = check(bundle(target, proposer={"method": "eagle3"}), Facts())
    assert fault.message == "method eagle3 needs a model"

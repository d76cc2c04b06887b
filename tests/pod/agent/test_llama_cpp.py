"""Sealing, staging and the driver, against the real llama-server."""

import os
import re
import socket
import subprocess

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM

from hack.support.kubectl import wait_for
from hack.support.tiny import write_checkpoint, write_tokenizer
from hack.support.vllm import free_port
from specrelease_api.bundle import Bundle
from specrelease_api.engines import DRIVERS
from specrelease_api.pod import MODELS_FOLDER
from specrelease_pod.agent.stage import stage
from specrelease_pod.sealing.convert import write_gguf
from specrelease_pod.sealing.sources import SourceError
from specrelease_sandbox import programs
from tests.pod.agent.models import write_ascii_checkpoint
from tests.pod.sealing.kernels import seal

DRIVER = DRIVERS["llama.cpp"]


@pytest.fixture(scope="module")
def server():
    assert f"=={DRIVER.version} " in programs.LLAMA_CPP[0]
    return programs.ensure(programs.LLAMA_CPP) / "llama-server"


def sealed(target, proposer=(), engine="llama.cpp", **more):
    proposer = {"method": "ngram"} | dict(proposer)
    document = {"target": {"model": str(target)} | more, "proposer": proposer}
    return seal(Bundle.model_validate(document | {"runtime": {"engine": engine, "maxBatch": 2}}))


def test_the_driver_owns_flags_that_the_server_has_under_all_their_names(server):
    text = subprocess.run([server, "--help"], capture_output=True, text=True).stdout
    lines = re.findall(r"^(-[\w.-]+(?:, +-[\w.-]+)*)", text, re.MULTILINE)
    groups = [set(line.replace(",", "").split()) for line in lines]
    owned = {flag for group in DRIVER.owned for flag in group.split()}
    assert set().union(*(group for group in groups if group & owned)) == owned
    assert set(DRIVER.methods.values()) <= set(re.search(r"--spec-type (\S+)", text)[1].split(","))
    assert DRIVER.key_variable in text and "{none,layer,row,tensor}" in text


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_it_drafts_and_gives_the_checkpoints_own_greedy_tokens(server, tmp_path, method):
    characters = 4 if method == "ngram" else 94  # With few, the output must repeat itself.
    target, draft = write_ascii_checkpoint(tmp_path / "target", characters), tmp_path / "draft.gguf"
    write_gguf(write_ascii_checkpoint(tmp_path / "draft", noise=0.05), draft, "q8_0")
    model = {"model": str(draft), "minConfidence": 0} if method == "draft" else {}
    bundle = sealed(target, {"method": method} | model, dtype="float32").bundle
    stage(bundle, tmp_path / "staged", speculative=True)
    words = DRIVER.target_arguments(bundle, ["tiny"]) + DRIVER.proposer_arguments(bundle)
    words = [word.replace(MODELS_FOLDER, str(tmp_path / "staged")) for word in words]
    words[words.index("--port") + 1] = str(port := free_port())
    prompt, url = [40, 41, 42, 43, 44], f"http://127.0.0.1:{port}"
    request = {"prompt": prompt, "n_predict": 60, "temperature": 0, "return_tokens": True}

    def is_up():
        assert process.poll() is None
        return accepts(port) and requests.get(url + DRIVER.health_path, timeout=60).ok

    with subprocess.Popen(
        [server, *words, "--threads", "1", "--spec-draft-threads", "1"]
    ) as process:
        try:
            wait_for("llama-server", is_up)
            reply = requests.post(f"{url}/completion", json=request, timeout=60).json()
        finally:
            process.kill()
    reference = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    logits = reference(torch.tensor([prompt + reply["tokens"]])).logits[0, len(prompt) - 1 : -1]
    shortfalls = logits.max(-1).values - logits[range(60), reply["tokens"]]
    assert shortfalls.max() < 0.05  # Rounding may tip a near tie; logits spread by about 2.
    assert DRIVER.tokens_in_reply(reply) == 60
    proposed, accepted = DRIVER.drafts_in_reply(reply)
    assert 0 < accepted <= proposed


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_file_that_has_changed_since_it_was_sealed_is_not_served(tmp_path):
    write_gguf(write_checkpoint(tmp_path / "target"), tmp_path / "a.gguf", "float16")
    bundle = sealed(tmp_path, file="a.gguf").bundle
    assert bundle.target.checkpoint == sealed(tmp_path / "a.gguf").bundle.target.checkpoint
    os.truncate(tmp_path / "a.gguf", 100)
    with pytest.raises(SourceError, match="has changed since it was sealed"):
        stage(bundle, tmp_path / "staged", speculative=False)
    with pytest.raises(SourceError, match="as GGUF"):
        sealed(tmp_path / "a.gguf")
    with pytest.raises(SourceError, match="there is no file"):
        sealed(tmp_path / "b.gguf")


def test_sealing_refuses_another_tokenizer_but_leaves_a_model_to_its_engine(tmp_path):
    target, draft = write_checkpoint(tmp_path / "t", "Qwen2ForCausalLM"), tmp_path / "d"
    assert "own converter" in sealed(target).faults[0].message
    (target / "config.json").write_text('{"architectures": ["DeepseekV3ForCausalLM"]}')
    write_tokenizer(write_checkpoint(draft), ("<a>", "<b>", "<c>"))
    refused = sealed(target, {"method": "draft", "model": str(draft)}, "vllm")
    assert [fault.reason for fault in refused.faults] == ["TokenizerMismatch"]
    (draft / "tokenizer.json").unlink()
    (draft / "model.safetensors").rename(draft / "pytorch_model.bin")
    assert sealed(
        target, {"method": "eagle3", "model": str(draft)}, "vllm"
    ).bundle.proposer.artifact

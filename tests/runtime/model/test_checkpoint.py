import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hack.support.measuring import weight_bytes
from hack.support.tiny import tiny_config, write_checkpoint
from specrelease_runtime.model.checkpoint import CheckpointError
from specrelease_runtime.model.decoder import load_model
from tests.runtime.kernels.forms import forms

SHARD, INDEX = "model-00001-of-00002.safetensors", "model.safetensors.index.json"


def configure(**fields):
    return lambda folder: (folder / "config.json").write_text(json.dumps(tiny_config(**fields)))


def overwrite(name, text):
    return lambda folder: (folder / name).write_text(text)


def truncate(folder):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-9])


def quantise(folder):
    tensors = {name: value.to(torch.int8) for name, value in load_file(folder / SHARD).items()}
    save_file(tensors, folder / SHARD)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / INDEX).unlink(), "only safetensors"),
        (lambda folder: (folder / SHARD).unlink(), SHARD),
        (truncate, SHARD),
        (quantise, "int8"),
        (overwrite("config.json", "{"), "config.json"),
        (overwrite(INDEX, '{"weight_map": {"a": "../b"}}'), "not a file beside it"),
        (configure(num_hidden_layers=3), "no tensor model.layers.2"),
        (configure(intermediate_size=97), r"gate_proj.weight is \[96, 64\]"),
    ],
)
def test_a_broken_checkpoint_is_refused_with_its_cause(tmp_path, damage, message):
    damage(write_checkpoint(tmp_path, shards=2))
    with pytest.raises(CheckpointError, match=message):
        load_model(tmp_path)


@forms("c")
def test_a_cpu_keeps_the_stored_type_unless_told_otherwise(kernels, tmp_path):
    write_checkpoint(tmp_path, dtype="float16")
    assert load_model(tmp_path, kernels=kernels).dtype == "float16"
    assert load_model(tmp_path, kernels=kernels, dtype="float32").dtype == "float32"
    with pytest.raises(ValueError, match="int4"):
        load_model(tmp_path, kernels=kernels, dtype="int4")


@forms("c")
def test_tied_embeddings_are_held_once(kernels, tmp_path):
    tied, untied = (
        load_model(write_checkpoint(tmp_path / str(tie), tie_word_embeddings=tie), kernels=kernels)
        for tie in (True, False)
    )
    head = sum(it.nbytes for it in vars(untied.weights.head).values() if torch.is_tensor(it))
    assert weight_bytes(untied) - weight_bytes(tied) == pytest.approx(head, rel=0.01)

import pytest
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoModelForCausalLM, AutoTokenizer

from hack.support.tiny import write_checkpoint
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.model.batch import Batch, Extent
from specrelease_runtime.model.decoder import load_model
from tests.runtime.kernels.forms import ON_GPU, forms

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5}
VARIANTS = {
    "llama": ("Llama", {}),
    "llama, tied and sharded": ("Llama", {"tie_word_embeddings": True, "shards": 3}),
    "llama, biased": ("Llama", {"attention_bias": True, "mlp_bias": True, "dtype": "float16"}),
    "linear rope": ("Llama", {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 50}),
    "llama3 rope": ("Llama", {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 64}}),
    "mistral": ("Mistral", {"sliding_window": None, "dtype": "float32"}),
    "mistral, windowed": ("Mistral", {"sliding_window": 7}),
    "qwen2": ("Qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen2, upper layers windowed": ("Qwen2", {**WINDOWED, "max_window_layers": 1}),
    "yarn": ("Qwen2", {"rope_parameters": YARN}),
    "yarn, tuned": (
        "Qwen2",
        {
            "rope_scaling": YARN
            | {"beta_fast": 8, "mscale": 2, "mscale_all_dim": 1, "truncate": False}
        },
    ),
    "qwen3": ("Qwen3", {"head_dim": 32, "attention_bias": True}),
    "qwen3, layer types": (
        "Qwen3",
        {**WINDOWED, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


def relative_error(kernels, folder, variant, length, dtype=None):
    family, fields = VARIANTS[variant]
    write_checkpoint(folder, f"{family}ForCausalLM", **fields)
    tokens = [37 * index % 259 for index in range(length)]
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([tokens])).logits[0]
    model = load_model(folder, kernels=kernels, dtype=dtype)
    kv, pages, half = model.allocate_kv(4), [2, 0, 3], length // 2
    chunks = [Extent(tokens[:half], 0, pages, half), Extent(tokens[half:], half, pages, half)]
    logits = torch.cat([model.forward(Batch([chunk]), kv) for chunk in chunks]).cpu()
    return (logits - expected).norm() / expected.norm()


@forms("c", "reference")
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(kernels, tmp_path, variant):
    assert relative_error(kernels, tmp_path, variant, 40) < 1e-5


@forms("interpreter")
def test_logits_match_transformers_through_tritons_interpreter(kernels, tmp_path):
    assert relative_error(kernels, tmp_path, "qwen3, layer types", 8) < 1e-5


@forms(ON_GPU)
@pytest.mark.parametrize(
    ("variant", "dtype", "tolerance"),
    [
        ("llama3 rope", None, 2e-2),
        ("qwen3, layer types", None, 2e-2),
        ("llama, biased", "float16", 3e-3),
        ("mistral, windowed", "float32", 1e-5),
    ],
)
def test_logits_match_transformers_on_a_gpu(kernels, tmp_path, variant, dtype, tolerance):
    assert relative_error(kernels, tmp_path, variant, 40, dtype) < tolerance


@pytest.mark.model
@forms("c")
def test_greedy_output_of_a_real_model_equals_transformers(kernels):
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    try:
        folder = snapshot_download(name, allow_patterns=files, local_files_only=True)
    except LocalEntryNotFoundError:
        folder = snapshot_download(name, allow_patterns=files)
    messages = [{"role": "user", "content": "Explain what a canary release is."}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=40)[0]
    assert len(expected) == len(tokens) + 40

    model = load_model(folder, kernels=kernels)
    kv, computed = model.allocate_kv(8), 0
    while len(tokens) < len(expected):
        logits = model.forward(Batch([Extent(tokens[computed:], computed, range(8))]), kv)
        computed = len(tokens)
        tokens += kernels.sample(logits, [Draw()]).tolist()
    assert tokens == expected.tolist()

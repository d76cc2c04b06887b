import pytest

from hack.support.tiny import tiny_config
from specrelease_pod.head_config import parse_head
from specrelease_pod.model_config import parse_config


@pytest.mark.parametrize(
    ("architecture", "name", "misfits"),
    [
        ("LlamaForCausalLM", "meta-llama/Llama-3.1-8B-Instruct", []),
        ("LlamaForCausalLM", "mirror/Meta-Llama-3.1-8B-Instruct", []),
        ("LlamaForCausalLM", "/models/llama", []),
        ("LlamaForCausalLM", "meta-llama/Llama-3.1-8B", ["model"]),
        ("MistralForCausalLM", "mistralai/Mistral-7B", ["architecture", "model"]),
    ],
)
def test_a_head_that_names_its_target_fits_no_other_of_the_same_shape(architecture, name, misfits):
    verifier = {
        "name_or_path": "meta-llama/Llama-3.1-8B-Instruct",
        "architectures": ["LlamaForCausalLM"],
    }
    document = {
        "speculators_model_type": "eagle3",
        "speculators_config": {"verifier": verifier},
        "transformer_layer_config": tiny_config(num_hidden_layers=1),
    }
    target = parse_config(tiny_config(architecture, num_hidden_layers=8))
    assert [it.split()[0] for it in parse_head(document).misfits(target, name)] == misfits

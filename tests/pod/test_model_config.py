import pytest

from hack.support.tiny import tiny_config
from specrelease_pod.model_config import ModelConfigError, UnsupportedModelError, parse_config


def test_old_and_new_spellings_give_the_same_config():
    new = tiny_config(rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 500})
    old = tiny_config(rope_scaling={"type": "linear", "factor": 2.0}, rope_theta=500.0)
    old["torch_dtype"] = old.pop("dtype")
    del old["head_dim"], old["architectures"]
    assert parse_config(old) == parse_config(new)


def test_yarn_extends_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert parse_config(tiny_config(rope_scaling=yarn)).max_positions == 2048


def test_qwen_ignores_its_window_unless_asked_to_use_it():
    assert parse_config(tiny_config("Qwen2ForCausalLM", sliding_window=8)).windows == (0, 0)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": None, "model_type": "mixtral"}, "mixtral"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"full_attention": {}}}, "differ by layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"head_dim": 512}, "head_dim"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(fields, name):
    with pytest.raises(UnsupportedModelError, match=name):
        parse_config(tiny_config() | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"hidden_size": None},
        {"vocab_size": 0},
        {"num_hidden_layers": "2"},
        {"num_key_value_heads": 3},
        {"rms_norm_eps": float("nan")},
        {"rope_scaling": "yarn"},
        {"eos_token_id": "</s>"},
    ],
    ids=str,
)
def test_a_malformed_field_is_named(fields):
    with pytest.raises(ModelConfigError, match=next(iter(fields))):
        parse_config(tiny_config() | fields)

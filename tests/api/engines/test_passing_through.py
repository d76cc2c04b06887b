"""What a stock engine is given that we need not understand."""

import json

import pytest

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.compatibility import Facts, check
from specrelease_api.engines import DRIVERS, with_control
from specrelease_api.names import API_VERSION
from specrelease_api.validation import validate
from tests.api.engines.test_drivers import DEFINED, bundle, each_engine, parse

LORA = {"lora": [{"name": "sql", "model": "/a/sql"}, {"name": "law", "model": "org/law"}]}
WRAPPER = ["sh", "-c", '. /env && exec vllm serve "$@"', "sh"]


def problems(given, **spec):
    canary = {"gate": {"peakConcurrency": 1}}
    spec = {"bundle": given.to_json(), "canary": canary} | spec
    release = {"apiVersion": API_VERSION, "kind": "SpeculativeRelease", "spec": spec}
    found = validate(release | {"metadata": {"name": "chat"}}, warnings=True)
    return [f"{'warning' if it.only_warns else 'error'} {it}" for it in found]


def with_container(**fields):
    return {"template": {"spec": {"containers": [{"name": "runtime"} | fields]}}}


@each_engine
def test_every_method_of_speculation_that_the_engine_defines_is_taken_by_name(engine):
    others = {*DEFINED[engine]["methods"]} - {*DRIVERS[engine].methods.values()}
    others -= {"NONE", "extract_hidden_states"}  # These propose nothing.
    assert len(others) > 3
    for name in others:
        given = bundle(engine, name.lower())
        parsed = parse(engine, given)
        config = json.loads(parsed.get("speculative_config", ["{}"])[0])
        assert name == (config.get("method") or parsed["speculative_algorithm"][0])
        assert problems(given) == []


def test_a_method_of_another_version_needs_that_version_s_image():
    (refusal,) = problems(bundle("vllm", "medusa"))
    assert refusal.startswith("error") and "suffix" in refusal and "runtime.image" in refusal
    (warning,) = problems(bundle("vllm", "medusa", runtime={"image": "vllm/vllm-openai:v0.32.0"}))
    assert warning.startswith("warning spec.bundle.proposer.method")


def test_a_method_that_the_shim_does_not_know_is_sealed_for_restart():
    assert with_control(bundle("vllm", "suffix")).runtime.control == "restart"


def test_a_method_is_plain_text_in_the_release_id():
    stored = bundle("vllm", "eagle3").to_json()
    assert type(stored["proposer"]["method"]) is str
    assert stored.keys() == {"target", "proposer", "runtime", "verifier", "controller"}
    assert release_id(Bundle.model_validate(stored)) == release_id(bundle("vllm", "eagle3"))


@pytest.mark.parametrize("flag", [["-dp", "8"], ["--data_parallel_size=8"]])
def test_experts_are_split_over_data_parallel_ranks_which_each_take_a_gpu(flag):
    given = bundle("vllm", runtime={"topology": {"ep": 8}, "args": flag})
    assert parse("vllm", given)["enable_expert_parallel"] == []
    assert problems(given, **with_container(resources={"limits": {"nvidia.com/gpu": 8}})) == []
    (short,) = problems(given, **with_container(resources={"limits": {"nvidia.com/gpu": 4}}))
    assert "takes 8 GPUs" in short


@each_engine
def test_a_flag_that_no_version_has_yet_passes_and_so_do_hundreds(engine):
    flags = [word for n in range(200) for word in (f"--a-new-flag-{n}", "its value")]
    assert problems(bundle(engine, runtime={"args": flags})) == []


@pytest.mark.parametrize(
    "command", [WRAPPER, [], ["/start", "--config", "x", "--port=9"], ["tini", "-c", "x"]]
)
def test_an_entry_point_is_the_user_s_own(command):
    assert problems(bundle("vllm", runtime={"command": command})) == []


@each_engine
def test_adapters_become_the_engine_s_own_flags(engine):
    given = bundle(engine, adapters=LORA)
    parsed = parse(engine, given)
    assert not check(given, Facts()) and parsed["enable_lora"] == []
    listed = parsed.get("lora_modules") or parsed["lora_paths"]
    assert listed == ["sql=/a/sql", "law=/tmp/specrelease-models/adapters/1"]


@each_engine
def test_an_engine_gets_a_bucket_s_address_and_not_the_user_s_version(engine):
    head = {"model": "gs://b/head", "revision": "v1"}
    given = bundle(engine, "eagle", target={"model": "s3://b/m", "revision": "v7"}, proposer=head)
    words = json.dumps(parse(engine, given))
    assert "s3://b/m" in words and "gs://b/head" in words and "revision" not in words
    (warning,) = problems(given)
    assert warning.startswith("warning") and "unchecked" in warning


def many(count, **more):
    return {"lora": [{"name": f"a{n}", "model": f"org/a{n}"} | more for n in range(count)]}


@pytest.mark.parametrize(
    ("engine", "changes", "field", "remedy"),
    [
        ("vllm", {"method": "draft_model"}, "proposer.method", "write draft"),
        ("sglang", {"method": "nextn"}, "proposer.method", "write mtp"),
        ("specrelease", {"method": "ngarm"}, "proposer.method", "use none, ngram, draft"),
        ("vllm", {"runtime": {"topology": {"ep": 3}, "args": ["-dp=4"]}}, "ep", "1 or to 4"),
        ("vllm", {"runtime": {"command": ["sh", "-c", "vllm serve"]}}, "command", '"$@"'),
        ("vllm", {"runtime": {"command": WRAPPER[:3]}}, "command", '"$@"'),
        ("vllm", {"runtime": {"command": ["a", "--hf_token=x"]}}, "command", "HF_TOKEN"),
        ("vllm", {"runtime": {"command": ["a", "--speculative-config", "{}"]}}, "command", "propo"),
        (
            "vllm",
            {"runtime": {"command": ["python", "-m", "vllm.entrypoints.openai.api_server"]}},
            "command",
            "put --model",
        ),
        ("vllm", {"runtime": {"expand": ["POD_IP"]}}, "expand", "add it to its env"),
        ("specrelease", {"runtime": {"command": []}}, "command", "set runtime.engine"),
        ("specrelease", {"adapters": {}}, "adapters", "set runtime.engine"),
        ("llama.cpp", {"adapters": LORA}, "adapters", "in args"),
        ("vllm", {"adapters": {"lora": LORA["lora"][:1] * 2}}, "lora", "rename"),
        ("vllm", {"adapters": many(1, model="s3://b/a")}, "lora", "mount a0"),
        ("vllm", {"adapters": many(49)}, "lora", "their commit"),
        ("vllm", {"adapters": LORA, "runtime": {"args": ["--lora-mod", "a=b"]}}, "args", "adapt"),
        ("vllm", {"target": {"model": "s3://b/m"}}, "target.revision", "version or digest"),
        ("vllm", {"target": {"model": "a/b", "unchecked": True}}, "unchecked", "leave this out"),
        ("llama.cpp", {"target": {"model": "gs://b/m"}}, "target.model", "mount it"),
        ("specrelease", {"target": {"model": "gs://b/m"}}, "target.model", "runtime.engine"),
    ],
)
def test_bad_input_is_refused_with_its_field_and_remedy(engine, changes, field, remedy):
    (error,) = (it for it in problems(bundle(engine, **changes)) if it.startswith("error"))
    assert error.partition(": ")[0].endswith(field) and remedy in error

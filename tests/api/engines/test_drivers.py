"""Against the definitions that `make engine-definitions` takes from vLLM and SGLang."""

import argparse
import json
from pathlib import Path

import pytest

from specrelease_api.bundle import Bundle, Method, release_id
from specrelease_api.compatibility import Facts, check
from specrelease_api.engines import DRIVERS
from specrelease_api.engines.driver import Drafts

DEFINED = {
    engine: json.loads(Path(__file__).with_name(f"{engine}.json").read_text())
    for engine in ("vllm", "sglang")
}
each_engine = pytest.mark.parametrize("engine", DEFINED)


def bundle(engine, method="ngram", *, proposer=(), runtime=(), **more):
    model = (
        {"model": "org/draft", "revision": "123"} if method in ("draft", "eagle", "eagle3") else {}
    )
    document = {
        "target": {"model": "org/target", "revision": "abc"},
        "proposer": {"method": method, "maxDepth": 3} | model | dict(proposer),
        "runtime": {"engine": engine} | dict(runtime),
    }
    return Bundle.model_validate(document | more)


def faults(*arguments, **options):
    return [(it.reason, it.field) for it in check(bundle(*arguments, **options), Facts())]


def parse(engine, given):
    """With a parser that has the engine's flags, and no others."""
    parser = argparse.ArgumentParser(allow_abbrev=False, conflict_handler="resolve")
    parser.add_argument("model_tag", nargs="?")
    for names in DEFINED[engine]["flags"]:
        parser.add_argument(*names.split(), nargs="*")
    driver = DRIVERS[engine]
    words = driver.target_arguments(given, ["chat", "x"]) + driver.proposer_arguments(given)
    return {name: it for name, it in vars(parser.parse_args(words)).items() if it is not None}


@each_engine
def test_the_definitions_are_of_the_drivers_version(engine):
    assert DEFINED[engine]["wheel"].startswith(f"{engine}-{DRIVERS[engine].version}-")


@each_engine
def test_every_name_in_a_driver_is_one_that_the_engine_defines(engine):
    driver, defined = DRIVERS[engine], DEFINED[engine]
    flags = {flag for names in defined["flags"] for flag in names.split()}
    flags |= {f"--no-{flag[2:]}" for flag in flags if flag.startswith("--enable-")}
    flags |= {
        f"--speculative-config.{k.replace('_', '-')}" for k in defined.get("speculativeKeys", ())
    }
    assert {flag for group in (*driver.owned, *driver.not_live) for flag in group.split()} <= flags
    assert set(driver.methods.values()) <= set(defined["methods"])
    assert set(driver.methods) == set(Method) - {Method.NONE}
    routes = {driver.health_path, driver.metrics_path, "/v1/completions", "/v1/chat/completions"}
    assert routes <= set(defined["routes"])
    assert {*driver.env, driver.key_variable} - {None} <= set(defined["variables"])
    assert "include_usage" in defined["streamOptions"]


@pytest.mark.parametrize("method", ["ngram", "draft", "eagle", "eagle3", "mtp"])
def test_a_bundle_becomes_vllms_arguments(method):
    runtime = {"topology": {"tp": 4, "pp": 2, "ep": 4}, "maxBatch": 64, "maxContext": 8192}
    extra = {"args": ["--speculative-config.draft_tensor_parallel_size", "1"]}
    given = bundle("vllm", method, runtime=runtime, proposer=extra)
    parsed = parse("vllm", given)
    config = json.loads(parsed.pop("speculative_config")[0])
    assert not check(given, Facts()) and config.keys() <= set(DEFINED["vllm"]["speculativeKeys"])
    assert config == {
        "method": "draft_model" if method == "draft" else method,
        "num_speculative_tokens": 3,
        "draft_tensor_parallel_size": 1,
    } | ({"model": "org/draft", "revision": "123"} if given.proposer.model else {})
    assert parsed == {
        "model_tag": "org/target",
        "served_model_name": ["chat", "x"],
        "host": ["127.0.0.1"],
        "port": ["8002"],
        "revision": ["abc"],
        "tokenizer_revision": ["abc"],
        "tensor_parallel_size": ["4"],
        "pipeline_parallel_size": ["2"],
        "enable_expert_parallel": [],
        "max_num_seqs": ["64"],
        "max_model_len": ["8192"],
    }


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        (
            [".load_format=gguf", ".extra.threads=2"],
            {"load_format": "gguf", "extra": {"threads": 2}},
        ),
        (['={"device": "cpu"}', ".load-format=gguf"], {"device": "cpu", "load_format": "gguf"}),
        (["=null", ".device=cpu"], {"device": "cpu"}),
    ],
)
def test_vllms_dotted_keys_nest(keys, wanted):
    extra = {"args": [f"--speculative-config.draft_load_config{key}" for key in keys]}
    given = bundle("vllm", "draft", proposer=extra)
    assert not check(given, Facts())
    assert json.loads(parse("vllm", given)["speculative_config"][0])["draft_load_config"] == wanted


def test_keys_that_nest_without_end_are_refused():
    given = bundle("vllm", "ngram", proposer={"args": [f"--speculative-config{'.' * 1000}=1"]})
    (fault,) = check(given, Facts())
    assert (fault.reason, "more than 8 deep" in fault.message) == ("ArgumentRefused", True)


@pytest.mark.parametrize(
    ("method", "algorithm"),
    [("ngram", "NGRAM"), ("draft", "STANDALONE"), ("eagle3", "EAGLE3"), ("mtp", "NEXTN")],
)
def test_a_bundle_becomes_sglangs_arguments(method, algorithm):
    runtime = {"topology": {"tp": 8, "ep": 2}, "maxBatch": 64, "kvCacheTokens": 4096}
    given = bundle("sglang", method, runtime=runtime)
    parsed = parse("sglang", given)
    assert not check(given, Facts())
    assert parsed["speculative_algorithm"] == [algorithm]
    assert parsed["speculative_num_draft_tokens"] == ["4"]
    assert parsed.get("speculative_num_steps") == (None if method == "ngram" else ["3"])
    assert parsed.get("speculative_draft_model_revision") == (given.proposer.model and ["123"])
    assert [parsed[it] for it in ("tp_size", "ep_size", "max_total_tokens", "enable_metrics")] == [
        *(["8"], ["2"], ["4096"], [])
    ]


@each_engine
def test_a_flag_is_refused_under_all_its_names_or_else_passes_through(engine):
    owned = {flag for group in DRIVERS[engine].owned for flag in group.split()}
    for names in map(str.split, DEFINED[engine]["flags"]):
        part = "proposer" if names[0].startswith(DRIVERS[engine].speculative) else "runtime"
        for flag in names:
            found = faults(engine, **{part: {"args": [flag, "1"]}})
            assert found == [("ArgumentRefused", f"{part}.args")] * bool(owned & {*names}), flag


@pytest.mark.parametrize(
    ("engine", "arguments"),
    [
        ("vllm", ["--tensor_parallel_size=2"]),
        ("vllm", ["--tensor-par", "2"]),
        ("vllm", ["--speculative-conf", "{}"]),
        ("vllm", ["--speculative-conf.method", "ngram"]),
        ("vllm", ["-sc.method", "ngram"]),
        ("vllm", ["-s", '{"method": "ngram", "rejection_sample_method": "synthetic"}']),
        ("vllm", ["-t", "2"]),
        ("vllm", ["--speculative-config.prompt_lookup_max=4"]),
        ("vllm", ["--config", "/etc/more.yaml"]),
        ("vllm", ["another/model"]),
        ("vllm", ["--enforce-eager", "--"]),
        ("vllm", ["--seed 1"]),
        ("sglang", ["--tp", "2"]),
        ("sglang", ["--speculative-algo=EAGLE"]),
        ("sglang", ["--log-level", "x" * 8000] * 8),
        ("llama.cpp", ["-m", "/other.gguf"]),
        ("llama.cpp", ["--spec_type", "ngram-mod"]),
    ],
)
def test_no_spelling_lets_an_argument_contradict_the_bundle(engine, arguments):
    assert faults(engine, runtime={"args": arguments}) == [("ArgumentRefused", "runtime.args")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--scheduler-cls", "my.Scheduler"], "--scheduler-cls replaces the scheduler"),
        (["--seed", "1", "--worker_cls=my.Worker"], "--worker-cls replaces the worker"),
        (["--worker-ext", "my.Extension"], "only extension"),
        (["-dp", "2"], "deadlock"),
        (["--data-parallel-size=2"], "deadlock"),
        (["--data-parallel-size", "1"], None),
        (["--scheduling-policy", "priority", "--enforce-eager"], None),
    ],
)
def test_arguments_that_rule_out_switching_live_are_accepted_and_named(arguments, cause):
    given = bundle("vllm", runtime={"args": arguments})
    why = DRIVERS["vllm"].why_not_live(given)
    assert not check(given, Facts())
    assert cause in why if cause else why is None


def test_the_baseline_may_differ_only_in_speculation():
    assert faults("vllm", proposer={"args": ["--enforce-eager"]}) == [
        ("ArgumentRefused", "proposer.args")
    ]


def test_every_lossy_way_of_accepting_is_refused():
    lossy = [("LossyAcceptance", "proposer.args")]
    for name in DEFINED["vllm"]["acceptanceMethods"]:
        arguments = [f"--speculative-config.rejection_sample_method={name}"]
        expected = lossy if name in ("synthetic", "fly") else []
        assert faults("vllm", proposer={"args": arguments}) == expected
    for flag, exact in DEFINED["sglang"]["acceptanceDefaults"].items():
        assert faults("sglang", proposer={"args": [flag, str(exact)]}) == []
        assert faults("sglang", proposer={"args": [flag, "0.9"]}) == lossy
        assert faults("sglang", proposer={"args": [flag[:-1] + "=0.9"]}) == lossy
    for name, off in DRIVERS["sglang"].env.items():
        assert DEFINED["sglang"]["variables"][name] == f"EnvFloat({off})"


@pytest.mark.parametrize(("cap", "wanted"), [(None, "48"), (200, "200")])
def test_sglang_s_two_kinds_of_pod_get_one_cap(cap, wanted):
    given = bundle("sglang", runtime={"imageGeneration": 2, "maxBatch": cap})
    words = DRIVERS["sglang"].target_arguments(given, ["chat"])
    assert words[words.index("--max-running-requests") + 1] == wanted


def test_sglang_s_health_generates_nothing_and_a_head_may_have_a_shorter_context():
    given = bundle("sglang", "eagle3", runtime={"imageGeneration": 2})
    plain, drafting = (DRIVERS["sglang"].variables(given, speculative=it) for it in (False, True))
    assert plain["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] == "0"
    assert drafting == plain | {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
    assert drafting.keys() == DEFINED["sglang"]["variables"].keys()


def test_a_seal_of_the_first_generation_keeps_its_arguments_and_variables():
    sglang, llama, given = DRIVERS["sglang"], DRIVERS["llama.cpp"], bundle("sglang", "eagle3")
    assert sglang.variables(given, speculative=True) == sglang.env
    assert "--max-running-requests" not in sglang.target_arguments(given, ["chat"])
    assert llama.target_arguments(bundle("llama.cpp"), ["chat"])[-1] == "--metrics"


def test_vllm_and_sglang_can_vary_k_by_themselves_but_a_bundle_decides_it():
    for engine, flag in (
        ("vllm", "--speculative-config.num_speculative_tokens_per_batch_size=[[1,8,3]]"),
        ("sglang", "--speculative-adaptive"),
    ):
        (fault,) = check(bundle(engine, proposer={"args": [flag]}), Facts())
        assert "proposer.maxDepth" in fault.message


def test_drafts_are_read_from_counters_that_the_engines_define():
    counted = {
        "vllm": {
            "vllm:spec_decode_num_draft_tokens_total": 300,
            "vllm:spec_decode_num_accepted_tokens_total": 140,
        },
        "sglang": {
            "sglang:spec_verify_calls_total": 100,
            "sglang:generation_tokens_total": 250,
            "sglang:num_requests_total": 10,
        },
    }
    for engine, totals in counted.items():
        assert totals.keys() <= set(DEFINED[engine]["counters"])
        assert DRIVERS[engine].drafts_in_metrics(totals, bundle(engine)) == Drafts(300, 140)


@pytest.mark.parametrize(
    ("engine", "changes", "field"),
    [
        ("vllm", {"verifier": {"promise": "TokenEquality"}}, "verifier.promise"),
        ("vllm", {"verifier": {"auditPercent": 1}}, "verifier.auditPercent"),
        ("vllm", {"controller": {"policy": "adaptive"}}, "controller.policy"),
        ("vllm", {"runtime": {"topology": {"tp": 4, "ep": 2}}}, "runtime.topology.ep"),
        ("vllm", {"runtime": {"graphBuckets": [8]}}, "runtime.graphBuckets"),
        ("sglang", {"method": "draft", "proposer": {"prefill": "lazy"}}, "proposer.prefill"),
        ("llama.cpp", {"method": "eagle3"}, "proposer.method"),
        ("specrelease", {"method": "mtp"}, "proposer.method"),
        ("specrelease", {"runtime": {"args": ["--x"]}}, "runtime.args"),
    ],
)
def test_what_an_engine_cannot_do_is_refused_and_not_ignored(engine, changes, field):
    assert [found for _, found in faults(engine, **changes)] == [field]


def test_a_stock_bundle_says_what_it_promises_and_keeps_its_id_when_stored():
    given = bundle("vllm")
    assert (given.verifier.promise, given.controller.policy) == ("Distribution", "fixed_k")
    assert release_id(Bundle.model_validate(given.to_json())) == release_id(given)
    assert not bundle("vllm", controller={"policy": "target_only"}).speculates

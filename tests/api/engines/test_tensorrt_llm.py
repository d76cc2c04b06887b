"""Its wheels are not on PyPI, so the names in the JSON file were copied from the files it cites."""

import argparse
import json
from pathlib import Path

import pytest
import yaml

from specrelease_api.engines import DRIVERS, with_control
from specrelease_api.engines.driver import Drafts
from specrelease_api.pod import DRAFT_FOLDER
from tests.api.engines.test_drivers import bundle, faults

ENGINE = "tensorrt-llm"
DRIVER = DRIVERS[ENGINE]
DEFINED = json.loads(Path(__file__).with_name(f"{ENGINE}.json").read_text())
PATHS = {*DEFINED["paths"], *(f"speculative_config.{it}" for it in DEFINED["speculativeKeys"])}


def test_every_name_in_the_driver_is_one_that_the_engine_defines():
    flags = [*" ".join(DEFINED["flags"]).split(), *(f"--set.{path}" for path in PATHS)]
    assert set(" ".join(DRIVER.owned).split()) <= {flag.replace("_", "-") for flag in flags}
    assert set(DRIVER.methods.values()) <= set(DEFINED["methods"])
    assert {DRIVER.health_path, DRIVER.metrics_path} <= set(DEFINED["routes"])
    totals = dict(zip(DEFINED["counters"], (140, 300), strict=True))
    assert DRIVER.drafts_in_metrics(totals, bundle(ENGINE)) == Drafts(300, 140)


@pytest.mark.parametrize(
    ("method", "theirs"),
    [("ngram", "SA"), ("draft", "Draft_Target"), ("eagle3", "Eagle3"), ("mtp", "MTP")],
)
def test_a_bundle_becomes_its_arguments(method, theirs):
    runtime = {"topology": {"tp": 4, "ep": 2}, "maxBatch": 64}
    given = bundle(ENGINE, method, runtime=runtime, target={"model": "org/a", "revision": "1e3"})
    parser = argparse.ArgumentParser(allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("model")
    for names in DEFINED["flags"]:
        parser.add_argument(*names.split(), action="append" if names == "--set" else "store")
    words = DRIVER.target_arguments(given, ["chat", "x"]) + DRIVER.proposer_arguments(given)
    parsed = vars(parser.parse_args(words))
    assigned = {key: yaml.safe_load(it) for key, it in (it.split("=") for it in parsed.pop("set"))}
    assert not faults(ENGINE, method, runtime=runtime) and assigned.keys() <= PATHS
    assert assigned == {
        "return_perf_metrics": True,
        "enable_iter_perf_stats": True,
        "tokenizer_revision": "1e3",
        "speculative_config.decoding_type": theirs,
        "speculative_config.max_draft_len": 3,
    } | ({"speculative_config.speculative_model": DRAFT_FOLDER} if given.proposer.model else {})
    assert parsed == {
        "model": "org/a",
        "served_model_name": "chat",
        "host": "127.0.0.1",
        "port": "8002",
        "hf_revision": "1e3",
        "tensor_parallel_size": "4",
        "pipeline_parallel_size": "1",
        "ep_size": "2",
        "max_batch_size": "64",
    }


@pytest.mark.parametrize(
    ("part", "arguments", "reason"),
    [
        ("runtime", ["--set", "kv_cache_config.dtype=fp8", "--trust_remote_code"], None),
        ("proposer", ["--set=speculative_config.max_matching_ngram_size=4"], None),
        ("runtime", ["--tp_size", "2"], "ArgumentRefused"),
        ("runtime", ["--set", "max_batch_size=2"], "ArgumentRefused"),
        ("runtime", ["--extra_llm_api_options", "/more.yaml"], "ArgumentRefused"),
        ("runtime", ["--set", "speculative_config={decoding_type: SA}"], "ArgumentRefused"),
        ("runtime", ["--set", "speculative_config.max_concurrency=4"], "ArgumentRefused"),
        ("proposer", ["--set", "speculative_config.max_draft_len=9"], "ArgumentRefused"),
        ("proposer", ["--set", "max_num_tokens=9"], "ArgumentRefused"),
        ("proposer", ["--set", "speculative_config.relaxed_topk=10"], "LossyAcceptance"),
    ],
)
def test_what_is_set_by_path_is_checked_as_a_flag_is(part, arguments, reason):
    assert faults(ENGINE, **{part: {"args": arguments}}) == [(reason, f"{part}.args")] * bool(
        reason
    )


def test_it_is_under_restart():
    assert with_control(bundle(ENGINE, runtime={"control": "auto"})).runtime.control == "restart"
    assert faults(ENGINE, runtime={"control": "live"})[0][1] == "runtime.control"

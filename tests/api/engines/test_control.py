"""Which bundles get a shim, and what vLLM is told of their depths."""

import json

import pytest

from specrelease_api.compatibility import why_not_live
from specrelease_api.engines import DRIVERS, with_control
from tests.api.engines.test_drivers import DEFINED, bundle, faults

DATA_PARALLEL = {"args": ["--data-parallel-size", "2"]}
SCHEDULE = {
    "policy": "batch_schedule",
    "schedule": [{"upToBatch": 8, "depth": 1}, {"upToBatch": 2, "depth": 9}],
}


@pytest.mark.parametrize(
    ("engine", "method", "runtime", "sealed", "why"),
    [
        ("vllm", "ngram", {}, "auto", None),
        ("vllm", "eagle3", {"topology": {"tp": 4}}, "auto", None),
        ("vllm", "ngram", {"control": "live"}, "live", None),
        ("vllm", "ngram", {"control": "restart"}, "restart", "runtime.control"),
        ("vllm", "ngram", DATA_PARALLEL, "restart", "--data-parallel-size"),
        ("vllm", "ngram", {"args": ["--scheduler-cls=a.B"]}, "restart", "--scheduler-cls"),
        ("vllm", "ngram", {"topology": {"pp": 2}, "control": "auto"}, "restart", "topology.pp"),
        ("vllm", "none", {}, None, None),
        ("sglang", "ngram", {}, None, None),
        ("sglang", "ngram", {"control": "auto"}, "restart", None),
    ],
)
def test_sealing_decides_whether_there_is_a_shim(engine, method, runtime, sealed, why):
    seal = with_control(bundle(engine, method, runtime=runtime))
    assert (seal.runtime.control, seal.has_shim) == (sealed, sealed in ("auto", "live"))
    if not seal.has_shim:
        assert why in why_not_live(seal, ()) if why else why_not_live(seal, ()) is None


def test_a_sealed_file_keeps_its_id():
    digest = "sha256:" + "0" * 64
    given = bundle("vllm", evidence={"receipt": digest})
    given = given.replace(target=given.target.replace(checkpoint=digest))
    assert with_control(given) == given


@pytest.mark.parametrize(
    ("engine", "runtime"), [("sglang", {}), ("vllm", DATA_PARALLEL), ("specrelease", {})]
)
def test_live_is_refused_where_it_cannot_be_had(engine, runtime):
    fields = [at for _, at in faults(engine, runtime=runtime | {"control": "live"})]
    assert fields == ["runtime.control"]


def test_a_schedule_needs_an_engine_that_follows_it():
    assert faults("vllm", controller=SCHEDULE) == []
    refused = [("SamplerUnsupported", "controller.policy")]
    assert faults("vllm", controller=SCHEDULE, runtime=DATA_PARALLEL) == refused
    assert faults("sglang", controller=SCHEDULE) == refused
    assert faults("vllm", controller={"policy": "adaptive"}) == refused


def table(words):
    config = json.loads(words[words.index("--speculative-config") + 1])
    assert config.keys() <= set(DEFINED["vllm"]["speculativeKeys"])
    return config.get("num_speculative_tokens_per_batch_size")


def test_a_shims_table_has_graphs_captured_for_k_0_at_every_batch_size():
    arguments = DRIVERS["vllm"].shim_arguments
    capped = arguments(bundle("vllm", runtime={"maxBatch": 16}))
    assert table(capped) == [[1, 15, 3], [16, 16, 0], [17, 17, 3]]
    assert [row[0] for row in table(arguments(bundle("vllm"))) if not row[2]] == [128, 256, 1024]


def test_under_restart_a_table_is_given_only_for_a_schedule():
    arguments = DRIVERS["vllm"].proposer_arguments
    assert table(arguments(bundle("vllm"))) is None
    assert table(arguments(bundle("vllm", controller=SCHEDULE))) == [
        [1, 2, 3],
        [3, 8, 1],
        [9, 10, 0],
    ]

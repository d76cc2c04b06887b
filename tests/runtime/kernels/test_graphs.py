from itertools import product

import pytest
import torch

from hack.support.tiny import TOKENIZER_SIZE
from specrelease_api.bundle import Bundle
from specrelease_runtime.assembly import settings_of
from specrelease_runtime.engine.target import load_target
from specrelease_runtime.model.batch import Batch, Extent
from tests.runtime.kernels.forms import ON_GPU, forms


def bundle(promise="TokenEquality", **runtime):
    parts = {"target": {"model": "a/b"}, "proposer": {"method": "ngram"}}
    return Bundle.model_validate(parts | {"verifier": {"promise": promise}, "runtime": runtime})


def test_a_bundle_that_declares_no_buckets_keeps_its_release_id():
    assert "graphBuckets" not in bundle().to_json()["runtime"]
    assert settings_of(bundle(graphBuckets=[6, 48]), 9).graph_buckets == (6, 48)


@pytest.mark.parametrize("buckets", [[], [0], [1025], [1] * 33])
def test_buckets_out_of_range_are_refused(buckets):
    with pytest.raises(ValueError, match="graphBuckets"):
        bundle(graphBuckets=buckets)


def test_graphs_are_counted_once_and_not_in_each_row_s_scratch_memory(target_model, monkeypatch):
    one_row = target_model.workspace_bytes(1, 1)
    monkeypatch.setattr(target_model.kernels, "graph_buckets", (8, 256))
    assert target_model.workspace_bytes(1, 1) == one_row
    assert target_model.graph_bytes > 4 * (8 + 256) * target_model.config.vocab_size


def test_the_warm_up_meets_every_tile():
    from specrelease_runtime.kernels.gpu.linear import WARM_UP_ROWS, choose_tile

    for generation, outputs, gated in product((8, 9, 10), (4096, 6144, 16384), (False, True)):
        met, needed = (
            {choose_tile(generation, rows, outputs, gated, 2) for rows in counts}
            for counts in (WARM_UP_ROWS, range(1, 1100))
        )
        assert met == needed


@forms(ON_GPU)
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("promise", "form"), [("TokenEquality", "triton"), ("Distribution", "cublas")]
)
def test_a_batch_takes_the_smallest_declared_graph_that_holds_it(
    target_folder, monkeypatch, promise, form
):
    declared = bundle(promise, graphBuckets=[300, 6], kvCacheTokens=1024)
    target = load_target(target_folder, settings_of(declared, TOKENIZER_SIZE))
    assert target.model.kernels.name == form
    replay, replayed = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda it: replayed.append(it) or replay(it)
    )

    def logits(rows):
        extent = Extent([index % 200 for index in range(rows)], 0, range(20), rows)
        return target.model.forward(Batch([extent]), target.kv)

    eager, tolerance = logits(301), 0 if form == "triton" else 0.03
    assert not replayed
    for rows in (1, 6, 7, 300):
        assert (logits(rows) - eager[:rows]).norm() <= tolerance * eager[:rows].norm()
    assert replayed[0] is replayed[1] is not replayed[2] is replayed[3]

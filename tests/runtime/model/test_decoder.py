import random

import pytest
import torch

from hack.support.measuring import weight_bytes
from hack.support.tiny import write_checkpoint
from specrelease_runtime.kernels.c.form import CKernels, instruction_sets
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.memory import release_memory, resident_bytes
from specrelease_runtime.model.batch import Batch, Extent
from specrelease_runtime.model.decoder import load_model
from tests.runtime.kernels.forms import C_FORMS, ON_GPU, forms

TOKENS = random.Random(0).choices(range(259), k=700)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(
        tmp_path_factory.mktemp("model"),
        "Qwen3ForCausalLM",
        hidden_size=256,
        intermediate_size=328,
        num_attention_heads=6,
        head_dim=128,
        max_position_embeddings=1024,
        use_sliding_window=True,
        sliding_window=90,
        max_window_layers=1,
    )


def prefill(model, tokens):
    extent = Extent(tokens, 0, range(44), wanted=len(tokens))
    return model.forward(Batch([extent]), model.allocate_kv(44))


@forms(*C_FORMS, ON_GPU)
@pytest.mark.parametrize(("threads", "page_size"), [(1, 16), (3, 7)])
def test_logits_are_bit_equal_whatever_the_chunks_neighbours_pages_and_threads(
    kernels, folder, monkeypatch, threads, page_size
):
    model = load_model(folder, kernels=kernels)
    sequences = [TOKENS, TOKENS[::-3], TOKENS[5:25]]
    expected = [prefill(model, tokens) for tokens in sequences]
    if kernels.name == "c":
        monkeypatch.setenv("SPECRELEASE_THREADS", str(threads))
        CKernels()

    chance, kv = random.Random(threads), model.allocate_kv(330, page_size)
    order = chance.sample(range(330), 330)
    done = dict.fromkeys(range(3), 0)
    while done:
        extents, kept = [], []
        for index in chance.sample(list(done), chance.randint(1, len(done))):
            start = done.pop(index)
            tokens = sequences[index][start : start + chance.choice([1, 1, 2, 6, 13, 40, 150])]
            rejected = chance.choices(range(259), k=chance.choice([0, 3]))
            fed = tokens + rejected
            extents.append(Extent(fed, start, order[index::3], wanted=len(fed)))
            kept.append(expected[index][start : start + len(tokens)])
            if start + len(tokens) < len(sequences[index]):
                done[index] = start + len(tokens)
        logits = model.forward(Batch(extents), kv).split([each.wanted for each in extents])
        for actual, rows in zip(logits, kept, strict=True):
            assert torch.equal(actual[: len(rows)], rows)


def test_avx2_and_avx512_give_the_same_bits(folder):
    if "avx512" not in instruction_sets():
        pytest.skip("this processor lacks avx512")
    wide, narrow = (load_model(folder, kernels=CKernels(name)) for name in ("avx512", "avx2"))
    assert torch.equal(prefill(wide, TOKENS[:99]), prefill(narrow, TOKENS[:99]))


@forms("c")
def test_the_one_call_forward_equals_its_kernels_one_at_a_time(kernels, folder, monkeypatch):
    model = load_model(folder, kernels=kernels)
    fused = prefill(model, TOKENS[:99])
    monkeypatch.setattr(CKernels, "bind", Kernels.bind)
    assert torch.equal(prefill(model, TOKENS[:99]), fused)


@forms("c", ON_GPU)
@pytest.mark.parametrize("length", [20, 300])
def test_only_wanted_rows_get_logits(kernels, folder, length):
    model = load_model(folder, kernels=kernels)
    kv, expected = model.allocate_kv(40), prefill(model, TOKENS[: length + 4])
    silent = Extent(TOKENS[:length], 0, range(20), wanted=0)
    assert model.forward(Batch([silent]), kv).shape == (0, model.config.vocab_size)
    extents = [
        Extent(TOKENS[length : length + 4], length, range(20), 2),
        Extent(TOKENS[:3], 0, [30]),
    ]
    assert torch.equal(model.forward(Batch(extents), kv), expected[[-2, -1, 2]])


@forms("c", ON_GPU)
def test_a_copied_page_serves_like_its_source_and_a_changed_row_does_not(kernels, folder):
    model = load_model(folder, kernels=kernels)
    kv = model.allocate_kv(2)
    model.forward(Batch([Extent(TOKENS[:9], 0, [0])]), kv)
    for tensor in (kv.pages.keys, kv.pages.values):
        tensor[:, 1] = tensor[:, 0]
    step = Batch([Extent(TOKENS[9:10], 9, [page]) for page in (0, 1)])
    assert torch.equal(*model.forward(step, kv))
    kv.row(page=1, slot=8)[0].neg_()
    assert not torch.equal(*model.forward(step, kv))


@forms("c")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Extent([], 0, [0]), "at least one token"),
        (lambda: Extent([1], -1, [0]), "position -1"),
        (lambda: Extent([1], 0, [0], wanted=2), "2 rows of logits"),
        (lambda: Extent([272], 0, [0]), "vocabulary of 272"),
        (lambda: Extent([-1], 0, [0]), "vocabulary of 272"),
        (lambda: Extent([1], 16, [0]), "17 positions do not fit"),
        (lambda: Extent([1], 0, [4]), "outside the store"),
        (lambda: Extent([1], 0, [-1]), "outside the store"),
        (lambda: Extent([1], 40, [0, 1, 2]), "exceed the model's 40"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused_before_any_write(kernels, folder, make, message):
    model = load_model(folder, kernels=kernels, max_positions=40)
    kv = model.allocate_kv(4)
    with pytest.raises(ValueError, match=message):
        model.forward(Batch([Extent([1], 0, [3]), make()]), kv)
    assert not kv.pages.values.any()


@forms("c")
def test_another_models_store_is_refused(kernels, folder):
    ours, theirs = (load_model(folder, kernels=kernels) for _ in range(2))
    with pytest.raises(ValueError, match="another model"):
        ours.forward(Batch([Extent([1], 0, [0])]), theirs.allocate_kv(1))


@forms("c", ON_GPU)
def test_a_dropped_model_and_store_give_their_memory_back(kernels, tmp_path):
    write_checkpoint(tmp_path, vocab_size=2**17)

    def load_and_run():
        model = load_model(tmp_path, kernels=kernels)
        kv = model.allocate_kv(4096)
        assert kv.nbytes == kv.page_count * model.bytes_per_page()
        kv.pages.values.fill_(1)
        model.forward(Batch([Extent(TOKENS[:9], 0, [0])]), kv)
        return weight_bytes(model) + kv.nbytes // 2, resident_bytes(kernels.device)

    load_and_run()  # The first run also pages in code.
    release_memory(kernels.device)
    before = resident_bytes(kernels.device)
    size, loaded = load_and_run()
    release_memory(kernels.device)
    assert loaded - before > 0.95 * size
    assert resident_bytes(kernels.device) - before < 0.05 * size


@forms("c")
def test_pages_cost_a_cpu_nothing_until_they_are_written(kernels, folder):
    model = load_model(folder, kernels=kernels)
    before = resident_bytes(kernels.device)
    kv = model.allocate_kv(model.pages_that_fit(share=0.5))
    model.forward(Batch([Extent(TOKENS[:9], 0, [kv.page_count - 1])]), kv)
    assert resident_bytes(kernels.device) - before < 2**24 < kv.nbytes / 10
    assert model.pages_that_fit(reserve_bytes=2**60) == 0

"""The GPU path's speed, with random weights in the shape of Llama 3 8B. It needs no network.

    python -m hack.benchmarks.gpu

Times are medians of wall-clock time on the host, from plain lists in to commits out.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from hack.support.measuring import weight_bytes
from specrelease_pod.model_config import parse_config
from specrelease_runtime.kernels.acceptance import Branch
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.kernels.select import select_kernels
from specrelease_runtime.kernels.shaping import Filter, Trial
from specrelease_runtime.model.batch import Batch, Extent
from specrelease_runtime.model.decoder import PAGE_SIZE, Model
from specrelease_runtime.model.weights import build_weights

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
DEPTH = 5
STREAMS = (1, 8, 32)
PREFILL = 2048


def milliseconds(run: Callable[[], object], repeats: int = 30) -> float:
    times = []
    for _ in range(repeats + 3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[3:])


def random_model(layers: int = 32) -> Model:
    def read(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        return 1 + values / 10 if len(shape) == 1 else values / shape[1] ** 0.5

    config = parse_config(CONFIG | {"num_hidden_layers": layers})
    kernels = select_kernels("triton", "cuda")
    return Model(config, kernels, build_weights(config, read, kernels, torch.bfloat16))


def bandwidth() -> float:
    """Bytes a millisecond: the better of a large copy, counting both ways, and a large sum."""
    source, destination = torch.randn(2, 2**30, device="cuda")
    copy = 2 * source.nbytes / milliseconds(lambda: destination.copy_(source))
    return max(copy, source.nbytes / milliseconds(source.sum))


class Streams:
    """Sequences of one length, in scattered pages."""

    def __init__(self, model: Model, context: int) -> None:
        self.model, self.context = model, context
        width = max(context + DEPTH, PREFILL) // PAGE_SIZE + 1
        self.kv = model.allocate_kv(max(STREAMS) * width)
        self.kv.pages.keys.normal_()
        self.kv.pages.values.normal_()
        self.tables = torch.randperm(self.kv.page_count).view(-1, width).tolist()
        self.tokens = torch.randint(model.config.vocab_size, (max(STREAMS), PREFILL)).tolist()

    def round(self, count: int, depth: int) -> None:
        """Forward, sample at temperature 1, and accept."""
        rows, kernels = depth + 1, self.model.kernels
        pairs = zip(self.tokens[:count], self.tables, strict=False)
        extents = [Extent(tokens[:rows], self.context, table, rows) for tokens, table in pairs]
        logits = self.model.forward(Batch(extents), self.kv)
        draws = [Draw(1.0, seed, position=row) for seed in range(count) for row in range(rows)]
        kernels.accept(kernels.sample(logits, draws), self.branches(count, depth))

    def branches(self, count: int, depth: int) -> list[Branch]:
        return [
            Branch(row[1 : depth + 1], self.context + 1, 99, (2,)) for row in self.tokens[:count]
        ]

    def ragged_samples(self, count: int) -> torch.Tensor:
        """Samples under which the sequences accept 2, 3, 4, 5, 0, 1, ... drafts."""
        samples = torch.tensor(self.tokens)[:count, 1 : DEPTH + 2]
        samples[range(count), (torch.arange(count) + 2) % (DEPTH + 1)] += 1
        return samples.flatten().cuda()

    def prefill(self) -> None:
        self.model.forward(Batch([Extent(self.tokens[0], 0, self.tables[0])]), self.kv)


def repadding_milliseconds(streams: Streams, count: int) -> float:
    """Unpad, append and repad, as a left-padded rectangular batch must after ragged acceptance.

    It is batched over sequences and layers, so that it pays for the copy and not for Python.
    """
    config, context = streams.model.config, streams.context
    samples = streams.ragged_samples(count).view(count, -1)
    tokens = torch.tensor(streams.tokens, device="cuda")[:count]
    drafts = tokens[:, 1 : DEPTH + 1]
    history = torch.cat([tokens.new_ones(count, context + 1), drafts], 1)
    row_width = 2 * config.layers * config.kv_heads * config.head_dim
    cache = torch.zeros(count, history.shape[1], row_width, device="cuda", dtype=torch.bfloat16)
    cache, sequence = cache.view(torch.complex128), torch.arange(count, device="cuda")[:, None]

    def synchronise() -> object:
        accepted = (samples[:, :-1] == drafts).cumprod(1).sum(1, keepdim=True)
        frontier = samples.gather(1, accepted)
        counts = accepted.flatten().tolist()
        longest = context + 1 + max(counts)
        source = torch.arange(longest, device="cuda") - (max(counts) - accepted)
        mask, source = functional.pad(source >= 0, (0, 1), value=True), source.clamp(min=0)
        repadded = torch.cat([history.gather(1, source), frontier], 1)
        # A batch that accepted evenly needs only to be cut.
        moved = cache[:, :longest] if min(counts) == max(counts) else cache[sequence, source]
        return repadded, mask, mask.cumsum(1) - 1, moved, frontier.tolist()

    return milliseconds(synchronise, 10)


def report_streams(streams: Streams, count: int, limit: float) -> None:
    model = streams.model
    step, full = (milliseconds(lambda k=k: streams.round(count, k)) for k in (0, DEPTH))
    weights = weight_bytes(model) - model.weights.embedding.data.nbytes - model.weights.rope.nbytes
    read = weights + count * streams.context * model.bytes_per_page(1)
    samples, branches = streams.ragged_samples(count), streams.branches(count, DEPTH)
    accept = milliseconds(lambda: model.kernels.accept(samples, branches), 100)
    repad = repadding_milliseconds(streams, count)
    print(
        f"| {count} | {step:.2f} ms | {read / limit / step:.0%} | {full:.2f} ms "
        f"| {full / step:.2f} | {accept:.3f} ms, {accept / full:.1%} "
        f"| {repad:.2f} ms, {repad / (full - accept + repad):.1%} |"
    )


def report_forms(streams: Streams) -> None:
    model, count = streams.model, max(STREAMS)
    cublas = Streams(replace(model, kernels=select_kernels("cublas", "cuda")), streams.context)
    print("\n| Work | Triton | cuBLAS |\n| --- | --- | --- |")
    for name, work in {
        "K=0 step, 1 stream": lambda form: form.round(1, 0),
        f"K={DEPTH} round, {count} streams": lambda form: form.round(count, DEPTH),
        f"Prefill of {PREFILL} tokens": Streams.prefill,
    }.items():
        # In turns, since a chip that has been busy runs slower.
        turns = [[milliseconds(partial(work, it), 3) for it in (streams, cublas)] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        print(f"| {name} | {ours:.2f} ms | {theirs:.2f} ms |")


def report_shaping(model: Model) -> None:
    """What a round adds for top-p and for the rejection verifier, beside the same in torch."""
    rows, kernels = max(STREAMS) * DEPTH, model.kernels
    logits = 3 * torch.randn(rows, model.config.vocab_size, device="cuda")
    proposed = (logits + torch.randn_like(logits)).softmax(1)
    filters, drafts = [Filter(row, 0.7, top_p=0.9) for row in range(rows)], proposed.argmax(1)
    trials = [Trial(row, 1.0, (row + 0.5) / rows, proposed[row]) for row in range(rows)]
    print(f"\n| For {rows} rows | Triton | Torch, by rows |\n| --- | --- | --- |")
    for name, work in {
        "Top-p": lambda form: form.filter(logits.clone(), filters),
        "Rejection sampling": lambda form: form.resample(logits.clone(), trials, drafts),
    }.items():
        forms = (kernels, select_kernels("reference", "cuda"))
        ours, theirs = (milliseconds(partial(work, form), 5) for form in forms)
        print(f"| {name} | {ours:.2f} ms | {theirs:.2f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=1024, help="tokens in each sequence")
    context = parser.parse_args().context
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device")
    torch.manual_seed(0)
    limit, model = bandwidth(), random_model()
    streams = Streams(model, context)
    print(f"{model.kernels.hardware_class}, torch {torch.__version__}, {context} tokens of context")
    print(f"measured bandwidth: {limit / 1e9:.2f} TB/s\n")
    print(f"| Streams | K=0 step | Of the limit | K={DEPTH} round | Over K=0 | Accept | Repad |")
    print("| --- " * 7 + "|")
    for count in STREAMS:
        report_streams(streams, count, limit)
    report_shaping(model)
    report_forms(streams)


if __name__ == "__main__":
    main()

"""The cost of a CPU forward pass by rows: the C kernels beside torch's and the bandwidth limit.

    python benchmarks/cpu.py [MODEL]

MODEL is a folder or a name on the Hugging Face hub. Run it on an otherwise idle machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from specrelease_runtime.kernels.cgroup import thread_count
from specrelease_runtime.kernels.memory import allocate
from specrelease_runtime.kernels.select import select_kernels
from specrelease_runtime.model.batch import Batch, Segment
from specrelease_runtime.model.decoder import PAGE_SIZE, Model, load_model

CONTEXT = 256
ROWS = (1, 2, 5, 8, 16)


def milliseconds(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def bandwidth() -> float:
    """Bytes a millisecond: the best of three ways to read a gigabyte, on the kernels' threads."""
    torch.set_num_threads(thread_count())
    data = allocate((2**16, 2**12), torch.float32, torch.device("cpu")).fill_(1)
    readers = (data.sum, data.max, partial(data.mv, data[0].clone()))
    return data.nbytes / min(milliseconds(read, 5) for read in readers)


def step_bytes(model: Model) -> int:
    """What one row must read: the matrices, the head and its context's KV."""
    weights = model.weights
    unread = weights.rope.nbytes
    if weights.embedding is not weights.head:
        unread += weights.embedding.data.nbytes
    return model.weight_bytes - unread + CONTEXT * model.bytes_per_page(1)


def measure(model: Model, repeats: int) -> dict[int, float]:
    """Milliseconds by rows: a prefill of the context, then each count of rows verified after it."""
    kv = model.allocate_kv((CONTEXT + max(ROWS)) // PAGE_SIZE + 1)
    pages = range(kv.page_count)
    prefill = Batch([Segment(range(CONTEXT), 0, pages)])
    times = {CONTEXT: milliseconds(partial(model.forward, prefill, kv), 3)}
    for rows in ROWS:
        batch = Batch([Segment(range(rows), CONTEXT, pages, wanted=rows)])
        times[rows] = milliseconds(partial(model.forward, batch, kv), repeats)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    name = parser.parse_args().model
    files = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
    folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files)

    limit = bandwidth()
    model = load_model(folder, kernels=select_kernels("c"))
    ours, floor = measure(model, 21), step_bytes(model) / limit
    print(f"{name}, {model.dtype}, {model.kernels.hardware_class}, {thread_count()} threads")
    print(
        f"measured bandwidth: {limit / 1e6:.1f} GB/s; one row runs at {floor / ours[1]:.0%} of it"
    )
    # Torch is at its fastest in fp32, where it need not widen weights at every step.
    model = load_model(folder, dtype="float32", kernels=select_kernels("reference", "cpu"))
    theirs = measure(model, 5)

    print("\n| Rows | C | Over one row | Torch, fp32 | Torch over C |\n" + "| --- " * 5 + "|")
    for rows in sorted(ours):
        print(
            f"| {rows} | {ours[rows]:.1f} ms | {ours[rows] / ours[1]:.2f} "
            f"| {theirs[rows]:.1f} ms | {theirs[rows] / ours[rows]:.2f} |"
        )


if __name__ == "__main__":
    main()

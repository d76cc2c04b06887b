"""Every engine and mode in the table, with its settings."""

from functools import cache
from pathlib import Path

import torch

from hack.benchmarks.cpu.ours import Ours

NGRAM = {"method": "ngram", "maxDepth": 7, "minConfidence": 0.05}
DRAFT = {"method": "draft", "maxDepth": 7, "minConfidence": 0.4, "quantization": "int8"}
# Then reading the prompt is done by the first token, as it is for the others' drafts.
DRAFT |= {"prefill": "always"}

OURS = {"K=0": {"method": "none"}, "n-gram": NGRAM, "draft": DRAFT}


def build(name, folder, draft, text, streams=1):
    """`name` is an engine and a mode, such as `ours n-gram` or `llama.cpp f16`."""
    engine, mode = name.split(" ", 1)
    if engine == "ours":
        return Ours(folder, draft, text, OURS[mode], streams)
    if engine == "llama.cpp":
        return _llama(mode, folder, draft, text, streams)
    return _transformers(mode, folder, draft, text)


def _llama(mode, folder, draft, text, streams):
    from hack.benchmarks.cpu.llama import Context, Draft, Llama, Lookup

    if mode in ("f16", "bf16"):
        return Llama(Context(folder, mode.upper(), streams), text)
    if mode == "f16 unfused":  # Flash attention is the faster for every batch but one row.
        return Llama(Context(folder, "F16", flash=False), text)
    proposer = Lookup(3, 2) if mode == "n-gram" else Draft(draft, "Q8_0", 7, 0.35)
    return Llama(Context(folder, "BF16" if multiplies_bfloat16() else "F16"), text, proposer)


def _transformers(mode, folder, draft, text):
    from hack.benchmarks.cpu.hugging_face import Transformers, assistant

    dtype, options = torch.bfloat16 if multiplies_bfloat16() else torch.float32, {}
    if mode == "n-gram":
        options = {"prompt_lookup_num_tokens": 5, "max_matching_ngram_size": 3}
    elif mode == "draft":
        options = {"assistant_model": assistant(draft, dtype, 8, 0.4)}
    return Transformers(folder, dtype, text, **options)


@cache
def multiplies_bfloat16():
    return "bf16" in Path("/proc/cpuinfo").read_text()

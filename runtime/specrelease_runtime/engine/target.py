"""The target model with its KV cache, sized for the device.

On a GPU the cache is sized once the weights are loaded, from the free memory less the graphs and
the largest round's scratch memory. A draft model has a page for each of the target's. If its pages
are the larger, or its weights do not fit beside both, it fails to load and the pod stays at K=0
until the bundle sets `runtime.kvCacheTokens`.
"""

from dataclasses import dataclass
from pathlib import Path

from specrelease_runtime.engine.pages import PagePool
from specrelease_runtime.engine.settings import (
    CPU_BATCH,
    CPU_PREFILL_ROWS,
    CPU_PREFIX_TOKENS,
    GPU_BATCH,
    GPU_PREFILL_ROWS,
    GPU_SHARE,
    GPU_SHARE_BESIDE_DRAFT,
    Limits,
    Settings,
)
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.select import select_kernels
from specrelease_runtime.model.decoder import Model, load_model
from specrelease_runtime.model.device import wanted_device
from specrelease_runtime.model.kv import KVStore


@dataclass(frozen=True, eq=False)
class LoadedTarget:
    model: Model
    kv: KVStore
    pool: PagePool
    settings: Settings
    limits: Limits


def load_target(folder: Path, settings: Settings, kernels: Kernels | None = None) -> LoadedTarget:
    kernels = kernels or select_kernels(
        device=wanted_device(),
        row_invariant=settings.row_invariant,
        graph_buckets=settings.graph_buckets,
    )
    model = load_model(
        folder, dtype=settings.dtype, kernels=kernels, max_positions=settings.max_context
    )
    return place_target(model, settings)


def place_target(model: Model, settings: Settings) -> LoadedTarget:
    on_cpu = model.kernels.device.type == "cpu"
    page_tokens, vocab_size = settings.page_tokens, model.config.vocab_size
    max_batch = settings.max_batch or (CPU_BATCH if on_cpu else GPU_BATCH)
    prefill_rows = settings.prefill_rows or (CPU_PREFILL_ROWS if on_cpu else GPU_PREFILL_ROWS)
    context = min(model.config.max_positions, settings.max_context or model.config.max_positions)
    verified_rows = max_batch * (settings.max_depth + 1)
    needed = context + verified_rows

    most_idle = None
    if settings.kv_tokens is not None:
        pages = -(-settings.kv_tokens // page_tokens)
    elif on_cpu:
        most_idle = CPU_PREFIX_TOKENS // page_tokens
        pages = -(-needed // page_tokens) + most_idle
    else:
        scratch = model.workspace_bytes(prefill_rows + verified_rows, verified_rows)
        fitting = model.pages_that_fit(
            page_tokens,
            share=GPU_SHARE_BESIDE_DRAFT if settings.has_draft_model else GPU_SHARE,
            reserve_bytes=scratch + model.graph_bytes,
        )
        # A small model leaves the rest of the device alone: a full batch, and as much for prefixes.
        longest = -(-(context + settings.max_depth + 1) // page_tokens)
        pages = min(fitting, 2 * max_batch * longest)
    limits = Limits(
        vocabulary=min(vocab_size, settings.vocabulary or vocab_size),
        max_batch=max_batch,
        max_context=min(context, pages * page_tokens),
        prefill_rows=prefill_rows,
        kv_tokens=pages * page_tokens,
        kv_tokens_needed=needed,
    )
    kv = model.allocate_kv(pages, page_tokens)
    return LoadedTarget(model, kv, PagePool(pages, page_tokens, most_idle), settings, limits)

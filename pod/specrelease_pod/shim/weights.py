"""Frees a proposer's weights under a running target, for good.

Captured graphs keep the weights' addresses, so they cannot be loaded again. The proposer's graphs
are never replayed afterwards, and the target's refer only to what the target holds, which stays.
Only references are dropped, so memory that anything else refers to is never taken from under it.
"""

import ctypes
import itertools
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef


def can_free(proposer: torch.nn.Module, target: torch.nn.Module) -> bool:
    """Not if a kernel has packed them out of reach, or anything else holds one."""
    named = proposer.named_parameters()
    if any(name.endswith(".weight") and not it.numel() for name, it in named):
        return False
    storages = [it.untyped_storage() for it in _own(proposer, target)]
    # The parameter is one holder, and this list the other.
    return bool(storages) and all(torch._C._storage_Use_Count(it._cdata) <= 2 for it in storages)


def free(proposer: torch.nn.Module, target: torch.nn.Module) -> tuple[int, int]:
    """The bytes that were freed, and those that something still holds."""
    own = _own(proposer, target)
    watch: Any = StorageWeakRef  # It has no annotations.
    sizes = [(watch(it.untyped_storage()), it.untyped_storage().nbytes()) for it in own]
    is_on_device = any(it.device.type != "cpu" for it in own)
    if is_on_device:
        torch.accelerator.synchronize()  # The step before may still be reading them.
    for parameter in own:
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = parameter.data.new_empty(0)
    if is_on_device:
        torch.accelerator.empty_cache()
    elif trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    freed = sum(size for storage, size in sizes if storage.expired())
    return freed, sum(size for _, size in sizes) - freed


def _own(proposer: torch.nn.Module, target: torch.nn.Module) -> list[torch.nn.Parameter]:
    """A head may share its target's embeddings and `lm_head`. Buffers are small, or shared."""
    held = itertools.chain(target.parameters(), target.buffers())
    shared = {it.untyped_storage().data_ptr() for it in held}
    own = (it for it in proposer.parameters() if it.untyped_storage().data_ptr() not in shared)
    return [it for it in own if it.numel()]

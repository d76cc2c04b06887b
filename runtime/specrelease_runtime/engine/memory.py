"""The memory ledger: how many draft rows fit beside everything that a round needs anyway.

Weights and committed KV are resident, and so already out of the free memory. Drafts' pages come
from the pool, which the scheduler counts. What is left to count is scratch memory.
"""

import torch

from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.kernels.memory import free_bytes

RESERVE_BYTES = 32 << 20


class MemoryLedger:
    def __init__(self, target: LoadedTarget) -> None:
        model, limits = target.model, target.limits
        self._device = model.kernels.device
        rows = limits.prefill_rows + limits.max_batch
        self.ordinary_bytes = model.workspace_bytes(rows, limits.max_batch)
        """The scratch memory of the largest round at K=0."""
        self.row_bytes = model.workspace_bytes(1, 1)
        """What each draft adds."""
        if target.settings.algorithm is Algorithm.REJECTION:
            self.row_bytes += 4 * limits.vocabulary
        # On a CPU, a KV row becomes resident only when it is first written.
        if self._device.type == "cpu":
            self.row_bytes += model.bytes_per_page(1)
        self.headroom_bytes = self.draft_rows = 0
        self.refresh()

    def refresh(self) -> None:
        self.headroom_bytes = _usable_bytes(self._device) - RESERVE_BYTES - self.ordinary_bytes
        self.draft_rows = max(self.headroom_bytes // self.row_bytes, 0)


def _usable_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_bytes(device)
    # `free_bytes` would empty the allocator's cache, which is too slow between rounds.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached

"""Keeps a model's weights end to end in huge pages, on a CPU.

A mapping gets huge pages only where it covers a whole aligned one. So a small model's matrices,
each in a mapping of its own, would get hardly any, and every round would walk the page tables.
"""

import torch
from torch import Tensor

from specrelease_runtime.kernels.memory import allocate

_SLAB_BYTES = 128 << 20
_LINE_BYTES = 64


class Slabs:
    """A slab is resident as far as it is filled, and is gone with the last tensor in it."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy that follows the last one, or the tensor itself if it would gain nothing."""
        size = tensor.nbytes
        if not (tensor.is_cpu and 0 < size <= _SLAB_BYTES // 4):
            return tensor
        if size > len(self._free):
            self._free = allocate((_SLAB_BYTES,), torch.uint8, tensor.device)
        place, self._free = self._free[:size], self._free[size + -size % _LINE_BYTES :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)

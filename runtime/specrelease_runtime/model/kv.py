"""The paged store of one model's keys and values. Who owns which page is the engine's business."""

from dataclasses import dataclass, field

from torch import Tensor

from specrelease_runtime.kernels.interface import Forward
from specrelease_runtime.kernels.operands import Pages, Weights


@dataclass(frozen=True, eq=False)
class KVStore:
    """Made by `Model.allocate_kv`. It keeps its model's weights alive, so drop the two together."""

    pages: Pages = field(repr=False)  # [layers, page_count, kv_heads, page_size, head_dim]
    weights: Weights = field(repr=False)
    forward: Forward = field(repr=False)

    @property
    def page_count(self) -> int:
        return self.pages.keys.shape[1]

    @property
    def page_size(self) -> int:
        """Positions in a page."""
        return self.pages.keys.shape[3]

    @property
    def nbytes(self) -> int:
        """The size when full. On a CPU, only pages that have been written are resident."""
        return self.pages.keys.nbytes + self.pages.values.nbytes

    def row(self, page: int, slot: int) -> tuple[Tensor, Tensor]:
        """Writable [layers, kv_heads, head_dim] views of one position's keys and values."""
        return self.pages.keys[:, page, :, slot], self.pages.values[:, page, :, slot]

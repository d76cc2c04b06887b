"""How each kernel's work is cut up, by GPU generation and count of rows.

A tile may follow the count of rows only where every tile sums alike. Ampere and Ada have one
matrix instruction for all tiles, and Hopper's two agree to the bit.
"""

from enum import IntEnum
from typing import NamedTuple

MOST_ROWS = 2**31


class Product(IntEnum):
    """The kinds of matrix that have tiles of their own."""

    NARROW = 0
    DEEP = 1
    MIDDLING = 2
    WIDE = 3
    GATED = 4

    @classmethod
    def of(cls, outputs: int, inputs: int, gated: bool) -> "Product":
        if gated:
            return cls.GATED
        if outputs > 4096:
            return cls.WIDE if outputs >= 16384 else cls.MIDDLING
        return cls.DEEP if inputs > 2 * outputs else cls.NARROW


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    ahead: int = 0
    """How many of each output's weights are fetched while waiting for the kernel before."""
    late: int = 0
    """1 if the next kernel starts only as this one ends."""


class AttentionTile(NamedTuple):
    queries: int
    warps: int
    stages: int
    ways: int
    """How many programs share the splits of one block of queries."""
    ahead: int = 0
    """How many tiles of a split's keys and values are fetched during the split before."""
    early: int = 0
    """1 if this kernel, and those that see one row, start the next before their inputs come."""


# For up to so many rows, a tile for each kind of product.
# Hopper's were the fastest of a sweep over whole forward passes of an 8B model.
HOPPER: dict[int, tuple[tuple[int, ...], ...]] = {
    16: (
        (16, 32, 256, 4, 7),
        (16, 32, 256, 4, 7),
        (16, 64, 128, 4, 6),
        (16, 64, 128, 4, 4),
        (16, 32, 256, 4, 3),
    ),
    32: (
        (64, 32, 256, 4, 4),
        (64, 32, 256, 4, 4),
        (64, 64, 128, 4, 5),
        (64, 64, 128, 4, 3),
        (64, 64, 64, 4, 6),
    ),
    64: (
        (64, 32, 256, 4, 4),
        (64, 32, 256, 4, 4),
        (64, 64, 128, 4, 5),
        (64, 64, 128, 4, 3),
        (64, 64, 64, 4, 6),
    ),
    128: (
        (64, 64, 128, 4, 5),
        (64, 64, 128, 4, 5),
        (64, 128, 128, 4, 4),
        (128, 256, 64, 8, 4),
        (128, 128, 64, 8, 4),
    ),
    192: (
        (64, 128, 128, 4, 4),
        (64, 128, 128, 4, 4),
        (64, 128, 64, 4, 4),
        (128, 256, 64, 8, 4),
        (64, 128, 64, 4, 5),
    ),
    512: (*[(64, 128, 128, 4, 4)] * 2, *[(128, 256, 64, 8, 4)] * 2, (128, 128, 64, 8, 4)),
    MOST_ROWS: (*[(128, 256, 64, 8, 4)] * 4, (128, 128, 64, 8, 3)),
}
HOPPER_ATTENTION: dict[int, tuple[int, ...]] = {
    1: (64, 4, 2, 8),
    16: (64, 4, 2, 8),
    32: (64, 4, 2, 8),
    64: (64, 4, 2, 8),
    256: (64, 4, 2, 8),
    MOST_ROWS: (64, 4, 2, 1),
}
# These fit the 99 KiB of shared memory that the smaller Ampere and Ada chips have.
_AMPERE: dict[int, tuple[tuple[int, ...], ...]] = {
    16: (*[(16, 32, 256, 4, 4)] * 3, (16, 64, 128, 4, 4), (16, 32, 128, 4, 4)),
    64: (*[(64, 32, 128, 4, 4)] * 2, *[(64, 64, 64, 4, 4)] * 3),
    MOST_ROWS: (*[(128, 128, 64, 8, 3)] * 4, (128, 64, 64, 8, 3)),
}
_ONLY = Tile(64, 64, 32, 4, 3)

WARM_UP_ROWS = (1, 16, 32, 64, 128, 192, 256, 512, 513)
"""Batches of these sizes meet every tile."""


def product_tile(generation: int, rows: int, product: Product, itemsize: int) -> Tile:
    table = {8: _AMPERE, 9: HOPPER}.get(generation)
    if table is None or itemsize != 2:
        return _ONLY
    return Tile(*table[min(limit for limit in table if rows <= limit)][product])


def attention_tile(generation: int, rows: int, itemsize: int) -> AttentionTile:
    if generation != 9 or itemsize != 2:
        return AttentionTile(64 if itemsize == 2 else 16, 4, 2, 8 if rows <= 256 else 1)
    return AttentionTile(*HOPPER_ATTENTION[min(it for it in HOPPER_ATTENTION if rows <= it)])

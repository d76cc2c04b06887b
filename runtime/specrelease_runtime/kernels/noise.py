"""Counter-based sampling noise: a pure function of (seed, choice, position, stream, token).

A row's key is hashed once on the host. Each token's bits are then one step of SplitMix64 from that
key, which every form of the kernels computes in the same integer arithmetic.
"""

import hashlib
import math
import struct
from dataclasses import dataclass
from typing import Final

INCREMENT: Final = 0x9E3779B97F4A7C15
FIRST_MULTIPLIER: Final = 0xBF58476D1CE4E5B9
SECOND_MULTIPLIER: Final = 0x94D049BB133111EB
_MASK: Final = 2**64 - 1

NO_TOKEN: Final = -1
"""Sampled from a row in which every logit is NaN or minus infinity. It must never be emitted."""


@dataclass(frozen=True, slots=True)
class Draw:
    """How to sample one row. The defaults are greedy."""

    temperature: float = 0.0
    """Zero means argmax, with the lowest index winning a tie."""
    seed: int = 0
    """The request's seed, taken modulo 2**64."""
    choice: int = 0
    """Which of the request's `n` completions this is."""
    position: int = 0
    """The position of the token being sampled."""
    stream: int = 0
    """Draws that differ only here are independent. A coupled draft and target share a stream."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, not {self.temperature}")

    @property
    def key(self) -> int:
        """The row's noise key, as a signed 64-bit integer."""
        fields = struct.pack("<Qqqq", self.seed & _MASK, self.choice, self.position, self.stream)
        digest = hashlib.blake2b(fields, digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)

    def bits(self, token: int) -> int:
        """The 52 noise bits of a token: enough that Gumbel noise reaches 36 before it is cut."""
        z = (self.key + (token + 1) * INCREMENT) & _MASK
        z = ((z ^ (z >> 30)) * FIRST_MULTIPLIER) & _MASK
        z = ((z ^ (z >> 27)) * SECOND_MULTIPLIER) & _MASK
        return (z ^ (z >> 31)) >> 12

    def uniform(self, token: int = 0) -> float:
        """A number strictly between 0 and 1. The token's Gumbel noise is -log(-log(this))."""
        return (self.bits(token) + 0.5) / 2**52

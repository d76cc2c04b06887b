"""The table of rotary position embeddings."""

import math

import torch
from torch import Tensor

from specrelease_pod.model_config import Rope, RopeType


def rope_table(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """Return [positions, head_dim] fp32: each position's cosines, then its sines."""
    # Angles are fp32, as they were when these models were trained.
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    scaled = _scaled_share(rope, frequencies)
    frequencies = frequencies / rope.factor * scaled + frequencies * (1 - scaled)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(rope.amplitude)


def _scaled_share(rope: Rope, frequencies: Tensor) -> Tensor:
    """How far each frequency is slowed: 0 leaves it alone, and 1 divides it by the factor."""
    match rope.type:
        case RopeType.DEFAULT:
            return torch.zeros_like(frequencies)
        case RopeType.LINEAR:
            return torch.ones_like(frequencies)
        case RopeType.LLAMA3:
            turns = frequencies * rope.original_positions / (2 * math.pi)
            return 1 - _ramp(turns, rope.slow_turns, rope.fast_turns)
        case RopeType.YARN:
            count = len(frequencies)
            first, last = (
                count * math.log(rope.original_positions / (2 * math.pi * turns), rope.theta)
                for turns in (rope.fast_turns, rope.slow_turns)
            )
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            return _ramp(torch.arange(count).float(), max(first, 0), min(last, 2 * count - 1))


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)

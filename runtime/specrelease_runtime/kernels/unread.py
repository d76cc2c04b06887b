"""Drafts that stay on the device, so that the host need not wait for each step of a draft model."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class Unread:
    """One round's drafts. On the host each has a stand-in: its negative index into `tokens`."""

    def __init__(self, device: torch.device) -> None:
        self.tokens = torch.empty(0, dtype=torch.int64, device=device)
        self._known: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, samples: Tensor) -> list[int]:
        """Return the samples' stand-ins. `NO_TOKEN` becomes token 0, a guess as good as any."""
        self.tokens = torch.cat([samples.clamp(min=0), self.tokens])
        return list(range(-len(self), len(samples) - len(self)))

    def resolve(self, tokens: Tensor) -> Tensor:
        """Replace stand-ins on the device, without waiting for it."""
        return torch.where(tokens < 0, self.tokens[tokens.clamp(max=0)], tokens)

    def learn(self, stand_ins: Iterable[int], tokens: Iterable[int]) -> None:
        """Keep values that came to the host with something else."""
        self._known.update(zip(stand_ins, tokens, strict=True))

    def read(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """Replace stand-ins on the host. It reads the device only for values not yet learnt."""
        if any(token < 0 and token not in self._known for token in tokens):
            self.learn(range(-len(self), 0), self.tokens.tolist())
        return tuple(self._known[token] if token < 0 else token for token in tokens)

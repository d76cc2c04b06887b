"""What every contender reports."""

import time
from dataclasses import dataclass, field


@dataclass
class Reply:
    """One greedy reply. Reading the prompt ends with the first tokens, and the rest is decoding."""

    started: float = field(default_factory=time.perf_counter)
    tokens: list = field(default_factory=list)
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decoded: int = 0

    def take(self, tokens):
        elapsed = time.perf_counter() - self.started
        if self.tokens:
            self.decode_seconds = elapsed - self.prefill_seconds
            self.decoded += len(tokens)
        else:
            self.prefill_seconds = elapsed
        self.tokens += tokens

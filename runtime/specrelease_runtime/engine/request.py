"""What goes into the engine and what comes out. Nothing here prints its tokens."""

from dataclasses import dataclass, field
from enum import StrEnum


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the target's logits become a token."""

    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = field(default=(), repr=False)
    min_tokens: int = 0
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each chosen one."""

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def features(self) -> frozenset[str]:
        """The sampler features in use, named as a bundle certifies them."""
        used = {
            "logit_bias": bool(self.logit_bias),
            "logprobs": self.logprobs is not None,
            "min_p": self.min_p > 0,
            "min_tokens": self.min_tokens > 0,
            "penalties": self.penalises,
            "temperature": self.temperature > 0,
            "top_k": self.top_k > 0,
            "top_p": self.top_p < 1,
        }
        return frozenset(name for name, is_used in used.items() if is_used)


@dataclass(frozen=True, slots=True)
class Request:
    """One choice of one client request."""

    id: int
    """Unique in the process. Of two requests of one priority, the lower ID goes first."""
    prompt: tuple[int, ...] = field(repr=False)
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    choice: int = 0
    priority: int = 0
    """Lower goes first."""
    may_speculate: bool = True
    audited: bool = False
    """Keep each token's log-probability for the audit, even if the client wants none."""
    release_id: str = ""
    """The release whose tokenizer made `prompt`. No other may serve it."""
    cache_salt: str | None = field(default="", repr=False)
    """Only requests with the same salt share prefixes. With None, it shares with no other."""


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The target's log-probabilities at one position, before penalties and temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Output:
    """What one round added to one request."""

    request_id: int
    tokens: tuple[int, ...] = field(default=(), repr=False)
    accepted: int = 0
    """How many of the leading `tokens` were drafts."""
    rejected: int = 0
    logprobs: tuple[Logprobs, ...] = ()
    finish: Finish | None = None

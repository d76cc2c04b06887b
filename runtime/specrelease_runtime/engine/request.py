"""What goes into the engine and what comes out. Nothing here prints its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol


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


class Guide(Protocol):
    """One reply's place in its grammar."""

    def is_ready(self, seconds: float = 0.0) -> bool:
        """Whether the grammar is compiled, after waiting at most so long."""

    def allowed(self, known: Sequence[int], drafts: Sequence[int]) -> bytes | None:
        """For each token of the vocabulary, 0 if it may not follow these; None if the drafts could
        not all be accepted. `known` only grows from call to call, and drafts leave no trace."""


class Grammar(Protocol):
    def start(self, prompt_length: int) -> Guide: ...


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
    grammar: Grammar | None = field(default=None, repr=False)

    def new_guide(self) -> Guide | None:
        return self.grammar.start(len(self.prompt)) if self.grammar else None


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"
    DEAD_END = "dead_end"
    """Its grammar allowed no token. That is the request's fault, where an error is ours."""
    TOOL_CALLS = "tool_calls"
    """What the server makes of a stop after whole calls."""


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

"""What a target and its drafter say to each other. A change of meaning needs a new VERSION.

A round sends one ask and gets one answer. A drafter only guesses: it has no say over output, the
target's cache or a request's end. So an answer may hold no probabilities, which rejection sampling
would have to believe. Under that verifier drafts are greedy and taken as certain, which keeps the
target's distribution, though at a high temperature fewer are accepted. Under the coupled one,
ordinary rounds get the very drafts that a colocated model would make.
"""

import hashlib
from array import array
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt

from specrelease_api.bundle import MAX_DEPTH
from specrelease_runtime.engine.request import Sampling

VERSION = 2

Token = Annotated[int, Field(ge=0, lt=2**31)]
Milliseconds = Annotated[NonNegativeFloat, Field(le=2**32)]


class Envelope(BaseModel):
    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )


class Opening(Envelope):
    """What the drafter must know to sample as the request does."""

    prompt_length: NonNegativeInt
    sampling: Sampling
    stop_tokens: frozenset[int] = frozenset()
    choice: NonNegativeInt = 0
    cache_salt: str | None = Field("", repr=False)
    scratch: bool = False
    """The profiler's: it is only timed, so its prompt is not read."""


class DraftRequest(Envelope):
    request_id: int
    base_state_generation: NonNegativeInt
    prefix_digest: str
    """Of all of the request's committed tokens."""
    max_depth: int = Field(ge=0, le=MAX_DEPTH + 1)
    tokens: tuple[Token, ...] = Field((), repr=False)
    """The committed tokens that this link has not carried yet."""
    assumed: tuple[Token, ...] = Field((), repr=False, max_length=MAX_DEPTH)
    """Drafts that are being verified, and that the proposal is to follow."""
    opening: Opening | None = None
    """Set when `tokens` starts from the beginning."""


class Ask(Envelope):
    """One round's requests. With none, it asks whether the drafter keeps up."""

    manifest_hash: str
    disable_count: NonNegativeInt
    target_iteration: NonNegativeInt
    deadline_ms: Milliseconds
    """From its arrival, since the two share no clock."""
    requests: tuple[DraftRequest, ...] = Field((), max_length=1024)
    ended: tuple[int, ...] = ()


class DraftResult(Envelope):
    request_id: int
    base_state_generation: NonNegativeInt
    prefix_digest: str
    """Of the tokens that the drafter holds as committed."""
    read: NonNegativeInt
    """How many tokens its cache holds. It proposes only once it has read them all."""
    proposal_tokens: tuple[Token, ...] = Field((), repr=False)
    proposal_probabilities: None = None
    """Always absent. Rejection sampling believes them, so they would let a drafter bend output."""


class Refusal(StrEnum):
    OTHER_RELEASE = "OtherRelease"
    OVERLOADED = "Overloaded"
    FAILED = "Failed"


class Answer(Envelope):
    disable_count: NonNegativeInt
    target_iteration: NonNegativeInt
    drafter_queue_ms: Milliseconds = 0.0
    drafter_compute_ms: Milliseconds = 0.0
    neighbours: int = Field(0, ge=0, le=2**32)
    """Other targets' requests that were drafted in the same batch."""
    refusal: Refusal | None = None
    results: tuple[DraftResult, ...] = ()


class Prefix:
    """A request's committed tokens only grow, so each is hashed once."""

    def __init__(self) -> None:
        self.length = 0
        self._hash = hashlib.blake2b(digest_size=12)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def extend(self, tokens: Sequence[int]) -> None:
        self.length += len(tokens)
        self._hash.update(array("i", tokens))

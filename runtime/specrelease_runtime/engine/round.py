"""What a round did, with its tokens. The governor gets only its counts."""

from dataclasses import dataclass
from typing import NamedTuple

from specrelease_pod.fault import Fault
from specrelease_runtime.engine.request import Output


class Stages(NamedTuple):
    """Seconds on the host's clock. A GPU's work ends within `accept`, unless it is profiled."""

    schedule: float = 0.0
    propose: float = 0.0
    verify: float = 0.0
    accept: float = 0.0
    publish: float = 0.0


@dataclass(frozen=True, slots=True)
class Round:
    outputs: tuple[Output, ...] = ()
    depth: int = 0
    rows: int = 0
    """Positions that the target processed, rejected drafts included."""
    prompt_rows: int = 0
    """Those of them that were of prompts."""
    seconds: float = 0.0
    shadow_proposals: int = 0
    shadow_matches: int = 0
    discarded: int = 0
    """Results that came too late, or twice."""
    fault: Fault | None = None
    failure: str | None = None
    """What stopped the round, whether or not it was speculation's fault. It published no token."""
    stages: Stages = Stages()  # noqa: RUF009
    proposer_rows: int = 0
    """Positions that the proposer read."""
    timely_tokens: int = 0
    """Those of the committed tokens whose request was within its objective."""
    unready: int = 0
    """Requests that stayed at K=0 because the proposer had not read all of their tokens."""
    unsupported: bool = False
    """Whether it ran at K=0 because no profile covers its shape."""

    @property
    def tokens(self) -> int:
        return sum(len(output.tokens) for output in self.outputs)

    @property
    def drafts(self) -> int:
        return sum(output.accepted + output.rejected for output in self.outputs)

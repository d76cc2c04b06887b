"""How an engine is set up, and the limits that come of it on a device.

- `SPECRELEASE_DEVICE` (`cuda` if there is one): `cpu` or `cuda`: the built-in engine then uses no
  other. The operator sets `cuda` in a pod that asks for an NVIDIA GPU; set it yourself if GPUs come
  from a resource claim.
- `SPECRELEASE_THREADS` (the cores that affinity and the CPU quota allow): The built-in engine's
  threads.
- `SPECRELEASE_INSTRUCTION_SET` (the processor's best): `avx512`, `avx2` or `portable`, for the
  built-in engine on a CPU. It decides the hardware class, so `avx2` makes mixed x86-64 nodes one
  class.
"""

from dataclasses import dataclass
from enum import StrEnum

# A CPU reads prompts slowly, and a round is the longest that a stream or a directive waits.
CPU_BATCH, CPU_PREFILL_ROWS = 16, 64
GPU_BATCH, GPU_PREFILL_ROWS = 128, 2048
# On a CPU a page costs memory only once written, so kept prefixes are what bounds an idle pod.
CPU_PREFIX_TOKENS = 4096
# A draft model is loaded later, with a page for each of the target's, which may be as large.
GPU_SHARE, GPU_SHARE_BESIDE_DRAFT = 0.9, 0.45


class Algorithm(StrEnum):
    COUPLED = "coupled"
    REJECTION = "rejection"


class Prefill(StrEnum):
    """When a proposer reads a request's tokens."""

    ALWAYS = "always"
    """As the target does, so that speculation can start in any round."""
    ELIGIBLE = "eligible"
    """Likewise, if the request starts while speculation is on. Others never speculate."""
    LAZY = "lazy"
    """In the rounds in which the request would speculate."""
    PROMPTS = "prompts"
    """Likewise, and as the target reads a prompt, unless the policy has just chosen K=0."""


@dataclass(frozen=True, slots=True)
class Settings:
    """What is None is chosen for the model and the device."""

    vocabulary: int | None = None
    """The tokenizer's size. IDs from here up are padding, and are never sampled."""
    max_depth: int = 0
    algorithm: Algorithm = Algorithm.COUPLED
    prefill: Prefill = Prefill.LAZY
    has_draft_model: bool = False
    dtype: str | None = None
    row_invariant: bool = True
    """Without it, a GPU may use faster kernels whose results depend on the batch."""
    graph_buckets: tuple[int, ...] | None = None
    max_batch: int | None = None
    max_context: int | None = None
    kv_tokens: int | None = None
    prefill_rows: int | None = None
    page_tokens: int = 16
    release_id: str = ""
    identity: tuple[tuple[str, str], ...] = ()
    """The bundle's fields that decide what a round costs. A profile holds only for these."""


@dataclass(frozen=True, slots=True)
class Limits:
    vocabulary: int
    max_batch: int
    max_context: int
    """The most tokens in one request, which is never more than the KV cache holds."""
    prefill_rows: int
    """The most prompt tokens read in one round."""
    kv_tokens: int
    kv_tokens_needed: int
    """One request of the longest context asked for, plus a full batch's speculative rows."""

"""Grammars, by llguidance: which tokens may follow a reply so far, and each of its drafts.

Run as a program, it tries to compile its input, and prints what is wrong with it.
"""

import contextlib
import os
import resource
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import takewhile
from operator import eq
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

TRIAL_SECONDS = 2
TRIAL_BYTES = 512 << 20
# Less than any thread's, so that what passes the trial cannot overflow the engine's.
_TRIAL_STACK_BYTES = 1 << 20
_LIMITS = LLParserLimits(verbose_errors=False)
_compiler = ThreadPoolExecutor(2, thread_name_prefix="grammar")


@dataclass(frozen=True, slots=True)
class Vocabulary:
    folder: Path
    size: int
    ends: frozenset[int]


@cache
def load_vocabulary(vocabulary: Vocabulary) -> LLTokenizer:
    """It stops every other thread meanwhile, so an engine calls it before it serves."""
    document = (vocabulary.folder / "tokenizer.json").read_text(encoding="utf-8")
    return LLTokenizer(document, vocabulary.size, sorted(vocabulary.ends))


@dataclass(frozen=True, slots=True)
class LarkGrammar:
    vocabulary: Vocabulary
    source: str = field(repr=False)
    salt: str = field(default="", repr=False)
    """Only requests with the same salt share what was compiled."""

    def start(self, prompt_length: int) -> "LarkGuide":
        return LarkGuide(self, prompt_length)


@lru_cache(32)
def _compile(grammar: LarkGrammar) -> LLMatcher:
    tokenizer = load_vocabulary(grammar.vocabulary)
    return LLMatcher(tokenizer, grammar.source, log_level=0, limits=_LIMITS)


class LarkGuide:
    """Its matcher has read the committed tokens, and then drafts that it can take back.

    Requests with `tools` or a `response_format` speculate like any other, whole or streamed, with
    the same guarantees: only the IDs of calls differ from one run to the next.
    [llguidance](https://github.com/guidance-ai/llguidance) gives the tokens that may follow the
    reply so far and each of its drafts, and the rest are masked before `top_k`, `top_p` and
    `min_p`. A draft model in the same pod proposes under the same mask; n-grams and a remote
    drafter do not.
    """

    def __init__(self, grammar: LarkGrammar, prompt_length: int) -> None:
        self._vocabulary = grammar.vocabulary
        self._compiled = _compiler.submit(_compile, grammar)
        self._matcher: LLMatcher | None = None
        self._prompt_length = self._known = prompt_length
        self._drafts: tuple[int, ...] = ()
        self._masks: dict[tuple[int, ...], bytes] = {}
        """For `_known` tokens and these drafts. The proposer's serve the verifier too."""

    def is_ready(self, seconds: float = 0.0) -> bool:
        return self._compiled.done() or bool(wait([self._compiled], seconds).done)

    def allowed(self, known: Sequence[int], drafts: Sequence[int]) -> bytes | None:
        if self._compiled.exception():
            return bytes(self._vocabulary.size)
        if len(known) != self._known:
            self._move(known, known[self._known :])
            self._known, self._drafts, self._masks = len(known), (), {}
        mask = self._mask(known, ())
        for depth, draft in enumerate(drafts, 1):
            if not mask[draft] or draft in self._vocabulary.ends:
                return None
            mask = self._mask(known, tuple(drafts[:depth]))
        return mask

    def _mask(self, known: Sequence[int], drafts: tuple[int, ...]) -> bytes:
        if drafts not in self._masks:
            matcher = self._move(known, drafts)
            mask = matcher.compute_logit_bias()
            self._masks[drafts] = bytes(len(mask)) if matcher.is_error() else mask
        return self._masks[drafts]

    def _move(self, known: Sequence[int], drafts: Sequence[int]) -> LLMatcher:
        matcher = self._matcher
        # An error is for good, but may have come of a draft that was then rejected.
        if matcher is None or matcher.is_error():
            matcher = self._matcher = self._compiled.result().deep_copy()
            matcher.consume_tokens(list(known[self._prompt_length : self._known]))
            self._drafts = ()
        kept = sum(takewhile(bool, map(eq, self._drafts, drafts)))
        matcher.rollback(len(self._drafts) - kept)
        matcher.consume_tokens(list(drafts[kept:]))
        self._drafts = tuple(drafts)
        return matcher


def _try(source: str) -> None:
    """The library's own limits do not bound its time or its stack."""
    os.nice(10)
    limits = {"CPU": TRIAL_SECONDS, "AS": TRIAL_BYTES, "CORE": 0}
    for name, limit in limits.items():
        with contextlib.suppress(ValueError):  # macOS cannot limit memory.
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))

    def report() -> None:
        matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        sys.stdout.buffer.write(matcher.get_error().encode())

    threading.stack_size(_TRIAL_STACK_BYTES)
    ThreadPoolExecutor(1).submit(report).result()


if __name__ == "__main__":
    _try(sys.stdin.buffer.read().decode())

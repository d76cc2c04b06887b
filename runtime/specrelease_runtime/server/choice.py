"""One choice's tokens becoming text.

Tokens are taken one at a time, so that text and stop strings fall in the same place however many
tokens a round brought.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from specrelease_runtime.engine.request import Finish, Logprobs, Output

_CONTEXT_TOKENS = 4
_MOST_PENDING_TOKENS = 32
_BROKEN = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True, slots=True)
class Scored:
    token: int = field(repr=False)
    logprobs: Logprobs
    offset: int
    """Where the token's text starts in the choice's."""


@dataclass(frozen=True, slots=True)
class Delta:
    index: int
    text: str = field(repr=False)
    scored: tuple[Scored, ...] = ()
    finish: Finish | None = None


class Choice:
    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        min_tokens: int = 0,
        continues: Sequence[int] = (),
    ) -> None:
        """`continues` is a prompt that the text runs on from, which decides a leading space."""
        self.index = index
        self.tokens = 0
        self.accepted = 0
        self.rejected = 0
        self.finish: Finish | None = None
        self._tokenizer = tokenizer
        self._stops = stops
        self._min_tokens = min_tokens
        self._stream = DecodeStream(skip_special_tokens=True)
        self._pending: list[int] = []
        """Tokens that the stream holds back, since their text ends in a broken character."""
        self._held = ""
        self._length = 0
        context = list(continues[-_CONTEXT_TOKENS:])
        if not tokenizer.decode(context).endswith(_BROKEN):
            for token in context:
                self._decode(token)

    def add(self, output: Output) -> Delta:
        scored: list[Scored] = []
        self.finish, self.rejected = output.finish, self.rejected + output.rejected
        for place, token in enumerate(output.tokens):
            self.tokens += 1
            self.accepted += place < output.accepted
            if output.logprobs:
                scored.append(Scored(token, output.logprobs[place], self._length))
            is_stop_token = output.finish is Finish.STOP and place == len(output.tokens) - 1
            if not is_stop_token and self._ends_at(self._decode(token)):
                self.finish = Finish.STOP
                self.rejected += max(output.accepted - place - 1, 0)
                break
        else:
            # Whole characters may share a token with the start of one that will never end.
            if self.finish and self._ends_at(self._tokenizer.decode(self._pending).rstrip(_BROKEN)):
                self.finish = Finish.STOP
        keep = 0 if self.finish else self._unsettled()
        settled = len(self._held) - keep
        text, self._held = self._held[:settled], self._held[settled:]
        return Delta(self.index, text, tuple(scored), self.finish)

    def _decode(self, token: int) -> str:
        """Nothing until a character's last byte has come."""
        # The stream would keep a run of special tokens, and decode it all again for each new one.
        decode = self._tokenizer.decode
        if not decode([token]) and decode([token], skip_special_tokens=False):
            return ""
        if piece := self._step(token):
            self._pending.clear()
            return piece
        self._pending.append(token)
        return self._give_up_waiting() if len(self._pending) > _MOST_PENDING_TOKENS else ""

    def _give_up_waiting(self) -> str:
        """Bytes that form no character would pile up likewise. No character is cut in two."""
        decode, pending = self._tokenizer.decode, self._pending
        early, late = pending[:-_CONTEXT_TOKENS], pending[-_CONTEXT_TOKENS:]
        if decode(early) + decode(late) != decode(pending):
            return ""
        self._stream, self._pending = DecodeStream(skip_special_tokens=True), []
        return str(decode(early)) + "".join(map(self._decode, late))

    def _step(self, token: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception:  # Raised, as nothing narrower, when new bytes change earlier text.
            self._stream = DecodeStream(skip_special_tokens=True)
            return self._stream.step(self._tokenizer, token) or ""

    def _ends_at(self, piece: str) -> bool:
        """Add one token's text, and cut it at the first stop string that it completes."""
        before = len(self._held)
        self._held += piece
        self._length += len(piece)
        if self.tokens <= self._min_tokens:
            return False
        found = (self._held.find(stop, max(before - len(stop) + 1, 0)) for stop in self._stops)
        cut = min((place for place in found if place >= 0), default=None)
        self._held = self._held[:cut]
        return cut is not None

    def _unsettled(self) -> int:
        """How much of the text's end could still turn out to begin a stop string."""
        sizes = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop) - 1, len(self._held)) + 1)
            if self._held.endswith(stop[:size])
        )
        return max(sizes, default=0)

"""One choice's tokens becoming text.

Tokens are taken one at a time, so that text and stop strings fall in the same place however many
tokens a round brought.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from specrelease_runtime.engine.request import Finish, Logprobs, Output

_CONTEXT_TOKENS = 4
_MOST_PENDING_TOKENS = 32
_NEVER = 2**62
_BROKEN = "\N{REPLACEMENT CHARACTER}"
# A special token that is matched but not shown is held as a surrogate, which no text has.
_FIRST_MARK = 0xD800


@dataclass(frozen=True, slots=True)
class Scored:
    token: int = field(repr=False)
    logprobs: Logprobs
    offset: int
    """Where the token's text starts in the choice's."""


@dataclass(frozen=True, slots=True)
class CallPart:
    index: int
    arguments: str = field(repr=False)
    id: str | None = None
    name: str | None = field(default=None, repr=False)
    """With the ID, in a call's first part alone."""


@dataclass(frozen=True, slots=True)
class Delta:
    index: int
    text: str = field(repr=False)
    scored: tuple[Scored, ...] = ()
    finish: Finish | None = None
    calls: tuple[CallPart, ...] = ()


class Choice:
    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        min_tokens: int = 0,
        continues: Sequence[int] = (),
        shown: Container[int] = (),
    ) -> None:
        """`continues` is a prompt that the text runs on from, which decides a leading space.
        Special tokens are left out of the text, but for those in `shown`."""
        self.index = index
        self.tokens = 0
        self.accepted = 0
        self.rejected = 0
        self.finish: Finish | None = None
        self._tokenizer = tokenizer
        self._written = self._marked = stops
        self._stops = set(stops)
        self._shown = shown
        self._marks: dict[int, str] = {}
        self._min_tokens = min_tokens
        self._stream = DecodeStream(skip_special_tokens=True)
        self._pending: list[int] = []
        """Tokens that the stream holds back, since their text ends in a broken character."""
        self._held = ""
        self._length = 0
        self._unsent: list[tuple[int, Scored]] = []
        """Scores that wait for their text, each with the place in `_held` where that ends.
        A token that ends within a character has no such place."""
        context = list(continues[-_CONTEXT_TOKENS:])
        if not tokenizer.decode(context).endswith(_BROKEN):
            for token in context:
                self._decode(token)

    def add(self, output: Output) -> Delta:
        self.finish, self.rejected = output.finish, self.rejected + output.rejected
        for place, token in enumerate(output.tokens):
            self.tokens += 1
            self.accepted += place < output.accepted
            is_stop_token = output.finish is Finish.STOP and place == len(output.tokens) - 1
            offset, ended = self._length, not is_stop_token and self._ends_at(self._decode(token))
            if output.logprobs:
                end = _NEVER if self._pending and offset == self._length else len(self._held)
                self._unsent.append((end, Scored(token, output.logprobs[place], offset)))
            if ended:
                self.finish = Finish.STOP
                self.rejected += max(output.accepted - place - 1, 0)
                break
        else:
            # Whole characters may share a token with the start of one that will never end.
            if self.finish and self._ends_at(self._tokenizer.decode(self._pending).rstrip(_BROKEN)):
                self.finish = Finish.STOP
        return self._release()

    def _release(self) -> Delta:
        """All that is settled. With log-probabilities, a token's text and its score go together."""
        settled, sent = len(self._held), len(self._unsent)
        if not self.finish:
            settled -= self._unsettled()
            if self._unsent:
                cuts = ((at, end) for at, (end, _) in enumerate(self._unsent, 1) if end <= settled)
                sent, settled = max(cuts, default=(0, 0))
        text, self._held = self._held[:settled], self._held[settled:]
        scored = tuple(it for _, it in self._unsent[:sent])
        self._unsent = [(end - settled, it) for end, it in self._unsent[sent:]]
        return Delta(self.index, self._unmarked(text), scored, self.finish)

    def _decode(self, token: int) -> str:
        """Nothing until a character's last byte has come."""
        # The stream would keep a run of special tokens, and decode it all again for each new one.
        decode = self._tokenizer.decode
        if not decode([token]) and (spelling := decode([token], skip_special_tokens=False)):
            return spelling if token in self._shown else self._mark(token, spelling)
        if piece := self._step(token):
            self._pending.clear()
            return piece
        self._pending.append(token)
        return self._give_up_waiting() if len(self._pending) > _MOST_PENDING_TOKENS else ""

    def _mark(self, token: int, spelling: str) -> str:
        """Only a stop string that spells all of a hidden token can see it."""
        if token not in self._marks and any(spelling in stop for stop in self._marked):
            self._marks[token] = mark = chr(_FIRST_MARK + len(self._marks))
            self._marked = [stop.replace(spelling, mark) for stop in self._marked]
            self._stops = {*self._written, *self._marked}
        return self._marks.get(token, "")

    def _unmarked(self, text: str) -> str:
        for mark in self._marks.values():
            text = text.replace(mark, "")
        return text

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
        self._length += len(self._unmarked(piece))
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

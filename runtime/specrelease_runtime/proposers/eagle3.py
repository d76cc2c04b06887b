"""Proposes with an EAGLE-3 head: one layer that reads the target's states and the next token.

Row `p` of its KV cache is made of the target's states at `p` and token `p + 1`. That token may lie
past a shared page, so requests share the combined states, and each has its own KV rows.

States are tapped only in a round in which the head was asked. For any other position, the target
reads the token again.

So K=0 costs nothing, and a round that taps runs the target one kernel at a time, with no CUDA
graph. After K=0 a request catches up one prompt chunk in a round, and stays at K=0 until it has. A
cached prefix keeps its states, so the head runs only its own layer over it. Beside its weights, a
head holds a float32 state for each token of the KV cache, and one layer's keys and values for four
times as many.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path

import torch
from torch import Tensor

from specrelease_pod.head_config import parse_head
from specrelease_runtime.engine.ledger import Ledger
from specrelease_runtime.engine.pages import PagePool, PageTable
from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.kernels.memory import allocate
from specrelease_runtime.kernels.operands import Matrix, Pages, Rows
from specrelease_runtime.model.batch import Batch, Extent
from specrelease_runtime.model.checkpoint import CheckpointError, TensorFiles
from specrelease_runtime.model.rope import rope_table
from specrelease_runtime.model.stepwise import Tap, launch, run_layer
from specrelease_runtime.model.weights import Packer
from specrelease_runtime.proposers.branches import DraftBranch, DraftSampler

# Its pages for each of the target's, since a shared prefix takes pages for every request.
_PAGES_EACH = 4
# The head reads so many shared states in the time that a round's backlog may take the target.
_SHARED_ROWS_EACH = 16


class Head:
    """The weights. Any embedding or output layer that it lacks is the target's."""

    def __init__(self, folder: Path, target: LoadedTarget) -> None:
        model, files = target.model, TensorFiles(folder, may_be_pickled=True)
        self.config = config = parse_head(files.read_json("config.json"))
        if misfits := "; ".join(config.misfits(model.config)):
            raise CheckpointError(f"the head was made for another target: {misfits}")
        self.taps = config.taps_in(model.config)
        self._kernels = kernels = model.kernels
        layer, self._dtype = config.layer, target.kv.pages.keys.dtype
        width, tapped = layer.hidden_size, config.target_hidden_size
        joined, words = len(self.taps) * tapped, config.scored_tokens
        at = "midlayer" if "midlayer.hidden_norm.weight" in files else "layers.0"
        layer = replace(layer, head_norms=f"{at}.self_attn.q_norm.weight" in files)
        layer = replace(layer, output_bias=f"{at}.self_attn.o_proj.bias" in files)
        # On a GPU, weights have the activations' type.
        on_cpu, stored = kernels.device.type == "cpu", files.read("fc.weight", (width, joined))
        pack = Packer(layer, files.read, kernels, stored.dtype if on_cpu else self._dtype)

        def own_or(theirs: Matrix, name: str, outputs: int) -> Matrix:
            fits = (theirs.outputs, theirs.inputs) == (outputs, width)
            shared = fits and f"{name}.weight" not in files
            return theirs if shared else pack.matrix({name: outputs}, width)

        self._embedding = own_or(model.weights.embedding, "embed_tokens", layer.vocab_size)
        self._output = own_or(model.weights.head, "lm_head", words)
        self._input_norm = pack.norm("input_norm", joined) if config.norm_before_fc else None
        parts = range(len(self.taps) if config.fc_norm else 0)
        self._part_norms = [pack.norm(f"fc_norm.{part}", tapped) for part in parts]
        self._fc = pack.matrix({"fc": width}, joined)
        self._hidden_norm = pack.norm(f"{at}.hidden_norm", width)
        self._layer = pack.layer(at, layer.windows[0], inputs=2 * width)
        self._norm = pack.norm("norm", width)
        rope = rope_table(layer.rope, layer.head_dim, target.limits.max_context)
        self._rope, self._ids = rope.to(kernels.device), None
        if words != layer.vocab_size:
            ids = torch.arange(words) + files.read("d2t", (words,), integers=True)
            if not 0 <= ids.min() <= ids.max() < layer.vocab_size:
                raise CheckpointError("tensor d2t names a token outside the vocabulary")
            self._ids = ids.to(kernels.device)

    def combine(self, states: Tensor) -> Tensor:
        kernels, exact = self._kernels, torch.float32
        if self._input_norm:
            states = kernels.norm(states, self._input_norm, exact)
        if self._part_norms:
            parts = zip(states.chunk(len(self.taps), 1), self._part_norms, strict=True)
            states = torch.cat([kernels.norm(it.contiguous(), by, exact) for it, by in parts], 1)
        return kernels.linear(states.to(self._dtype), self._fc)

    def advance(self, states: Tensor, pages: Pages, rows: Rows) -> Tensor:
        """Write the rows' KV, and return the states of those that are wanted."""
        kernels, layer = self._kernels, self._layer
        embedded = kernels.embed(self._embedding, rows.tokens)
        normed = kernels.norm(states, self._hidden_norm, torch.float32)
        both = kernels.norm(embedded, layer.attention_norm, self._dtype), normed.to(self._dtype)
        joined, hidden = torch.cat(both, 1), normed if self.config.norm_before_residual else states
        run_layer(kernels, layer, self._rope, joined, hidden, rows, pages)
        return hidden.index_select(0, rows.wanted)

    def score(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Logits for the target's vocabulary, and the states that the next drafts start from."""
        config, normed = self.config, self._kernels.norm(states, self._norm, torch.float32)
        logits = self._kernels.linear(normed.to(self._dtype), self._output).mul_(config.logit_scale)
        if self._ids is not None:
            wide = logits.new_full((len(logits), config.layer.vocab_size), -math.inf)
            logits = wide.index_copy_(1, self._ids, logits)
        return logits, normed if config.norm_output else states


@dataclass(slots=True)
class _Session:
    ledger: Ledger
    table: PageTable = field(default_factory=PageTable)
    tapped: tuple[Extent, Tensor] | None = None
    """The last that the target read for it, rejected drafts included, with the states."""


@dataclass(slots=True)
class _Backlog:
    """What one round must fetch into the store of states."""

    budget: int
    """In rows that the target reads again."""
    shared_budget: int
    tapped: list[tuple[Extent, Tensor]] = field(default_factory=list)
    again: list[Extent] = field(default_factory=list)


class Eagle3Proposer:
    def __init__(
        self, head: Head, target: LoadedTarget, min_confidence: float | None = None
    ) -> None:
        self._head, self._target = head, target
        self._sampler = DraftSampler(target, min_confidence)
        kernels, layer, pool = target.model.kernels, head.config.layer, target.pool
        self._page_tokens = pool.page_tokens
        self._pool = PagePool(_PAGES_EACH * pool.size, pool.page_tokens)
        shape = self._pool.size, layer.kv_heads, pool.page_tokens, layer.head_dim
        self._pages = kernels.allocate_pages(shape, target.kv.pages.keys.dtype)
        slots = pool.size * pool.page_tokens, layer.hidden_size
        self._states = allocate(slots, torch.float32, kernels.device, lazy=True)
        """Combined, in the target's own pages."""
        self._prefix_of: dict[int, bytes] = {}
        """For each page that `_states` has whole, the key of the prefix that it ends."""
        self._sessions: dict[int, _Session] = {}

    def propose(self, entries: Sequence[Entry]) -> list[Proposal]:
        branches = [DraftBranch(entry, entry.ledger.draft_length) for entry in entries]
        work, states = self._catch_up(branches)
        while work:
            states = self._advance([extent for _, extent in work], states)
            if not (drafting := [branch for branch, extent in work if extent.wanted]):
                break
            logits, states = self._head.score(states)
            going = self._sampler.extend(drafting, logits)
            if len(going) < len(drafting):
                states = states[[drafting.index(branch) for branch in going]]
            work = [(branch, self._next_row(branch)) for branch in going]
        tap = Tap(self._head.taps, partial(self._keep, entries))
        # A draft's row is made of the head's own state, so it is never counted as read.
        return [
            Proposal(it.read, tuple(it.drafts), tuple(it.distributions), tap=tap) for it in branches
        ]

    def forget(self, request_id: int) -> None:
        if session := self._sessions.pop(request_id, None):
            self._pool.shrink(session.table, 0)

    def _keep(self, entries: Sequence[Entry], batch: Batch, states: Tensor) -> None:
        asked = {(it.start, it.pages): self._sessions.get(it.ledger.request.id) for it in entries}
        sizes = [len(extent.tokens) for extent in batch.extents]
        for extent, own in zip(batch.extents, torch.split(states, sizes), strict=True):
            if session := asked.get((extent.start, tuple(extent.pages))):
                session.tapped = extent, own

    def _catch_up(
        self, branches: Sequence[DraftBranch]
    ) -> tuple[list[tuple[DraftBranch, Extent]], Tensor]:
        """A request whose states cannot all be had within the round's budget stays at K=0."""
        rows, work, slots = self._target.limits.prefill_rows, [], []
        backlog = _Backlog(rows, _SHARED_ROWS_EACH * rows)
        for branch in branches:
            entry, start = branch.entry, max(branch.read - 1, 0)
            session = self._session(entry)
            if session and (end := self._find_states(session, entry, start, backlog)) > start:
                branch.read, wanted = end + 1, int(entry.depth > 0 and end == entry.start)
                tokens = entry.ledger.tokens[start + 1 : end + 1]
                work.append((branch, Extent(tokens, start, session.table.pages, wanted)))
                slots += self._slots(entry.pages, start, end)
        self._store(backlog)
        for branch, extent in work:
            table = branch.entry.ledger.table
            whole = slice(extent.start // self._page_tokens, extent.end // self._page_tokens)
            self._prefix_of.update(zip(table.pages[whole], table.keys[whole], strict=False))
        return work, self._states[self._target.model.kernels.upload(slots)]

    def _session(self, entry: Entry) -> _Session | None:
        """None if there are no pages for its rows."""
        id_, rows = entry.ledger.request.id, entry.end + entry.depth
        session = self._sessions.setdefault(id_, _Session(entry.ledger))
        if not self._pool.grow(session.table, rows):
            for other, it in list(self._sessions.items()):
                if not it.ledger.table.pages:  # Preempted, and so it will start again.
                    self.forget(other)
        return session if self._pool.grow(session.table, rows) else None

    def _find_states(self, session: _Session, entry: Entry, at: int, backlog: _Backlog) -> int:
        """How far from `at` the store will have the request's states."""
        table, tokens, end = entry.ledger.table, entry.ledger.tokens, entry.start
        first = last = end
        if session.tapped:
            extent, states = session.tapped
            agreed = sum(takewhile(bool, map(eq, extent.tokens, tokens[extent.start : end])))
            first, last = extent.start, extent.start + agreed
        while at < end:
            page = at // self._page_tokens
            stop = min((page + 1) * self._page_tokens, first if at < first else end, end)
            if first <= at < last:
                stop, extent = last, Extent(tokens[at:last], at, entry.pages, 0)
                backlog.tapped.append((extent, states[at - first : last - first]))
            elif (
                page < len(table.keys)
                and self._prefix_of.get(table.pages[page]) == table.keys[page]
            ):
                if backlog.shared_budget <= 0:
                    break
                backlog.shared_budget -= stop - at
            elif not table.is_scratch:  # The profiler's rows are only timed.
                if backlog.budget <= 0:
                    break
                backlog.again.append(Extent(tokens[at:stop], at, entry.pages, 0))
                backlog.budget -= stop - at
            at = stop
        return at

    def _store(self, backlog: _Backlog) -> None:
        target, extents = self._target, [extent for extent, _ in backlog.tapped] + backlog.again
        states = [own for _, own in backlog.tapped]
        if backlog.again:
            states.append(target.model.read_again(Batch(backlog.again), target.kv, self._head.taps))
        if extents:
            slots = [slot for it in extents for slot in self._slots(it.pages, it.start, it.end)]
            for slot in slots:
                self._prefix_of.pop(slot // self._page_tokens, None)
            self._states[target.model.kernels.upload(slots)] = self._head.combine(torch.cat(states))

    def _slots(self, pages: Sequence[int], start: int, end: int) -> list[int]:
        size = self._page_tokens
        return [pages[at // size] * size + at % size for at in range(start, end)]

    def _next_row(self, branch: DraftBranch) -> Extent:
        pages = self._sessions[branch.entry.ledger.request.id].table.pages
        return Extent(branch.drafts[-1:], branch.entry.start + len(branch.drafts) - 1, pages)

    def _advance(self, extents: Sequence[Extent], states: Tensor) -> Tensor:
        model = self._target.model
        rows = model.rows(Batch(extents), self._pool.size, self._page_tokens)
        return launch(model.kernels, partial(self._head.advance, states, self._pages), rows)

"""Proposes with a smaller model, which samples as the request asks.

Its KV cache has a page for each of the target's and uses the same page tables, so it can neither
leak pages nor run out of them, and requests share its prefixes as they do the target's.
"""

from collections.abc import Sequence
from pathlib import Path

from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.kernels.unread import Unread
from specrelease_runtime.model.batch import Batch, Extent
from specrelease_runtime.model.decoder import Model, load_model
from specrelease_runtime.proposers.branches import DraftBranch, DraftSampler

# After a round in which every draft was accepted, the last of them and the frontier are unread.
_USUAL_BACKLOG = 2


_Work = list[tuple[DraftBranch, Extent]]


class DraftProposer:
    def __init__(
        self, model: Model, target: LoadedTarget, min_confidence: float | None = None
    ) -> None:
        self._vocabulary = target.limits.vocabulary
        if model.config.vocab_size < self._vocabulary:
            raise ValueError(
                f"the draft model has {model.config.vocab_size} token IDs, "
                f"and the target's tokenizer {self._vocabulary}"
            )
        self._model = model
        self._sampler = DraftSampler(target, min_confidence)
        self._kv = model.allocate_kv(target.kv.page_count, target.kv.page_size)
        self._backfill_rows = target.limits.prefill_rows
        self._prefix_of: dict[int, bytes] = {}
        """For each page that this model has filled, the key of the prefix that it ends."""

    @classmethod
    def load(
        cls,
        folder: Path,
        target: LoadedTarget,
        min_confidence: float | None = None,
        *,
        quantized: bool = False,
    ) -> "DraftProposer":
        kernels, context = target.model.kernels, target.limits.max_context
        model = load_model(folder, kernels=kernels, max_positions=context, quantized=quantized)
        return cls(model, target, min_confidence)

    def propose(self, entries: Sequence[Entry]) -> list[Proposal]:
        branches = [DraftBranch(entry, entry.ledger.draft_length) for entry in entries]
        work = self._catch_up(branches)
        kernels = self._model.kernels
        # To stop when unsure, the host must see each step's result.
        deferred = kernels.takes_unread and not self._sampler.min_confidence
        unread = Unread(kernels.device) if deferred else None
        while work:
            logits = self._model.forward(Batch([extent for _, extent in work], unread), self._kv)
            for branch, extent in work:
                branch.read = extent.end
            drafting = [branch for branch, extent in work if extent.wanted]
            going = self._sampler.extend(drafting, logits, unread)
            work = [(it, Extent(it.drafts[-1:], it.read, it.entry.pages)) for it in going]
        for branch in branches:
            self._note_prefix(branch)
        return [
            Proposal(it.read, tuple(it.drafts), tuple(it.distributions), unread) for it in branches
        ]

    def forget(self, request_id: int) -> None:
        pass

    def _catch_up(self, branches: list[DraftBranch]) -> _Work:
        """A request that cannot be read to its end within the round's budget stays at K=0."""
        work: _Work = []
        budget, page_size = self._backfill_rows, self._kv.page_size
        written: set[int] = set()
        for branch in branches:
            self._note_prefix(branch)
        for branch in branches:
            entry = branch.entry
            start = branch.read = self._skip_prefix(branch)
            end = min(entry.end, start + _USUAL_BACKLOG + budget)
            pages = entry.pages[start // page_size :]
            too_long = entry.end + entry.depth > self._model.config.max_positions
            # Of requests that share a new prefix, one writes it and the rest wait for that.
            if too_long or pages[0] in written:
                continue
            written.update(pages)
            budget -= max(end - start - _USUAL_BACKLOG, 0)
            wanted = int(entry.depth > 0 and end == entry.end)
            tokens = entry.ledger.tokens[start:end]
            work.append((branch, Extent(tokens, start, entry.pages, wanted)))
        for page in written:
            self._prefix_of.pop(page, None)
        return work

    def _note_prefix(self, branch: DraftBranch) -> None:
        table = branch.entry.ledger.table
        for index in reversed(range(min(branch.read // self._kv.page_size, len(table.keys)))):
            if self._prefix_of.get(table.pages[index]) == table.keys[index]:
                return
            self._prefix_of[table.pages[index]] = table.keys[index]

    def _skip_prefix(self, branch: DraftBranch) -> int:
        """Where reading must start, past the pages that were written for another request."""
        table, page_size = branch.entry.ledger.table, self._kv.page_size
        index = branch.read // page_size
        while index < len(table.keys):
            if self._prefix_of.get(table.pages[index]) != table.keys[index]:
                break
            index += 1
        return max(branch.read, index * page_size)

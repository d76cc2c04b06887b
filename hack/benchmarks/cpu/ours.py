"""This project's engine, set up from a bundle as a pod sets it up."""

from dataclasses import replace
from functools import cache
from itertools import count

from hack.benchmarks.cpu.timing import Reply
from specrelease_api.bundle import Bundle
from specrelease_pod.permit import PermitMode
from specrelease_runtime.assembly import policy_of, settings_of
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import place_target
from specrelease_runtime.kernels.select import select_kernels
from specrelease_runtime.model.decoder import load_model
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.proposers.ngram import NgramProposer

CONTEXT = 1280


@cache
def load(folder, quantized=False):
    return load_model(folder, kernels=select_kernels("c"), quantized=quantized)


def bundle_of(folder, draft, proposer, streams):
    if proposer["method"] == "draft":
        proposer = proposer | {"model": str(draft)}
    return Bundle.model_validate(
        {
            "target": {"model": str(folder)},
            "proposer": proposer,
            "controller": {"policy": "fixed_k"},
            "runtime": {"maxContext": CONTEXT, "kvCacheTokens": streams * CONTEXT},
        }
    )


class Ours:
    def __init__(self, folder, draft, text, proposer, streams):
        bundle = bundle_of(folder, draft, proposer, streams)
        settings = replace(settings_of(bundle, text.vocabulary), release_id="")
        target, floor = place_target(load(folder), settings), bundle.proposer.min_confidence
        self._engine, self._stops, self._ids = (
            Engine(target, policy_of(bundle)),
            text.stop_tokens,
            count(),
        )
        if proposer["method"] == "ngram":
            self._engine.use_proposer(NgramProposer(floor))
        elif proposer["method"] == "draft":
            model = load(draft, quantized=bool(bundle.proposer.quantization))
            self._engine.use_proposer(DraftProposer(model, target, floor))

    def reply(self, prompt, most):
        self._engine.target.pool.forget_prefixes()
        reply = Reply()
        self._engine.add(Request(next(self._ids), prompt, most, stop_tokens=self._stops))
        while len(self._engine.scheduler):
            for output in self._step().outputs:
                reply.take(output.tokens)
        return reply

    def start_streams(self, prompts):
        """Read the prompts, and return how many rows that took: early streams decode meanwhile."""
        self._engine.cancel_all()
        self._engine.target.pool.forget_prefixes()
        rows, waiting = 0, set()
        for prompt in prompts:
            waiting.add(id_ := next(self._ids))
            self._engine.add(Request(id_, prompt, CONTEXT - len(prompt)))
        while waiting:
            round_ = self._step()
            waiting -= {output.request_id for output in round_.outputs}
            rows += round_.rows
        return rows

    def advance_streams(self):
        """Decode a round, and return how many tokens it made."""
        return self._step().tokens

    def _step(self):
        round_ = self._engine.step(PermitMode.ON)
        if round_.failure:
            raise RuntimeError(f"a round failed with {round_.failure}")
        return round_

"""From logits to the distribution that a request asked for.

Rows are shaped one at a time, so that a row's result cannot depend on the rows beside it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from specrelease_runtime.engine.request import Logprobs, Request
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.noise import Draw

# A nucleus is nearly always this small, and sorting a whole vocabulary is slow.
_LIKELY_NUCLEUS = 512


class Stream(IntEnum):
    """Independent sources of noise at one position."""

    TARGET = 0
    DRAFT = 1
    ACCEPTANCE = 2


def draw(request: Request, position: int, stream: Stream = Stream.TARGET) -> Draw:
    sampling = request.sampling
    return Draw(sampling.temperature, sampling.seed, request.choice, position, stream)


def shape(
    kernels: Kernels, row: Tensor, request: Request, known: Sequence[int], drafts: Sequence[int]
) -> None:
    """Bias, penalise and filter, in place, the [vocabulary] logits that follow these tokens."""
    sampling = request.sampling
    if sampling.logit_bias:
        tokens, biases = zip(*sampling.logit_bias, strict=True)
        row[list(tokens)] += row.new_tensor(biases)
    if sampling.penalises:
        _penalise(row, request, [*known, *drafts])
    if len(known) + len(drafts) - len(request.prompt) < sampling.min_tokens:
        row[[token for token in request.stop_tokens if token < len(row)]] = -math.inf
    if not sampling.temperature:
        return
    if 0 < sampling.top_k < len(row):
        row.masked_fill_(row < row.topk(sampling.top_k).values[-1], -math.inf)
    if sampling.top_p < 1:
        shares = probabilities(kernels, row, sampling.temperature)
        row.masked_fill_(shares < _nucleus_floor(shares, sampling.top_p), -math.inf)
    if sampling.min_p > 0:
        floor = row.max() + sampling.temperature * math.log(sampling.min_p)
        row.masked_fill_(row < floor, -math.inf)


def probabilities(kernels: Kernels, row: Tensor, temperature: float) -> Tensor:
    return kernels.log_softmax(((row - row.max()) / temperature)[None])[0].exp()


def read_logprobs(logprobs: Tensor, tokens: Sequence[int], top: int) -> tuple[Logprobs, ...]:
    """From [rows, vocabulary] log-probabilities, those of each row's token and its likeliest."""
    rows = logprobs[: len(tokens)]
    chosen = rows[list(range(len(tokens))), list(tokens)].tolist()
    if not top:
        return tuple(Logprobs(value) for value in chosen)
    likeliest = (row.topk(min(top, len(row))) for row in rows)
    return tuple(
        Logprobs(value, tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
        for value, best in zip(chosen, likeliest, strict=True)
    )


def _penalise(row: Tensor, request: Request, history: list[int]) -> None:
    sampling = request.sampling
    if (factor := sampling.repetition_penalty) != 1:
        seen = list(set(history))
        values = row[seen]
        row[seen] = torch.where(values > 0, values / factor, values * factor)
    if counts := Counter(history[len(request.prompt) :]):
        frequency, presence = sampling.frequency_penalty, sampling.presence_penalty
        row[list(counts)] -= row.new_tensor([n * frequency + presence for n in counts.values()])


def _nucleus_floor(shares: Tensor, top_p: float) -> Tensor:
    """The least probability in the smallest set of likeliest tokens that reaches `top_p`."""
    for size in (min(_LIKELY_NUCLEUS, len(shares)), len(shares)):
        likeliest = shares.topk(size).values
        # Summed on the host: a GPU's running sums vary from one call to the next.
        short = int((likeliest.cpu().double().cumsum(0) < top_p).sum())
        if short < size:
            break
    return likeliest[min(short, size - 1)]

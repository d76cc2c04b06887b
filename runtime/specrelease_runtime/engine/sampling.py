"""From logits to the distribution that a request asked for.

A row's result never depends on the rows beside it, and nothing here waits for the device
but a grammar, which must see the drafts.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from specrelease_runtime.engine.request import Guide, Logprobs, Request
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.kernels.shaping import Filter
from specrelease_runtime.kernels.unread import Unread


class RowContext(NamedTuple):
    """What a row of logits follows."""

    request: Request
    known: Sequence[int]
    drafts: Sequence[int] = ()
    unread: Unread | None = None
    guide: Guide | None = None


class Stream(IntEnum):
    """Independent sources of noise at one position."""

    TARGET = 0
    DRAFT = 1
    ACCEPTANCE = 2


def draw(request: Request, position: int, stream: Stream = Stream.TARGET) -> Draw:
    sampling = request.sampling
    return Draw(sampling.temperature, sampling.seed, request.choice, position, stream)


def shape(kernels: Kernels, logits: Tensor, places: Sequence[RowContext]) -> None:
    """Bias, penalise, mask and filter [rows, vocabulary] logits in place, a row for each place."""
    filters = []
    for index, place in enumerate(places):
        request, it = place.request, place.request.sampling
        if it.logit_bias:
            tokens, biases = zip(*it.logit_bias, strict=True)
            logits[index][kernels.upload(tokens)] += kernels.upload(biases, logits.dtype)
        if it.penalises:
            _penalise(kernels, logits[index], place)
        if len(place.known) + len(place.drafts) - len(request.prompt) < it.min_tokens:
            stops = [token for token in request.stop_tokens if token < logits.shape[1]]
            logits[index].index_fill_(0, kernels.upload(stops), -math.inf)
        if place.guide:
            _mask(logits[index], place, place.guide)
        if it.filters:
            filters.append(Filter(index, it.temperature, it.top_k, it.top_p, it.min_p))
    if filters:
        kernels.filter(logits, filters)


def on_device(kernels: Kernels, tokens: Sequence[int], unread: Unread | None) -> Tensor:
    uploaded = kernels.upload(tokens)
    return unread.resolve(uploaded) if unread else uploaded


def pick_logprobs(logprobs: Tensor, tokens: Tensor, top: int) -> Tensor:
    """For each row: its token's log-probability, then those of the likeliest, then their IDs."""
    chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])
    if not top:
        return chosen
    # One row at a time, because the order of ties follows the shape.
    likeliest = (row.topk(min(top, len(row))) for row in logprobs)
    return torch.cat([chosen, torch.stack([torch.cat(tuple(best)) for best in likeliest])], 1)


def read_logprobs(picked: Tensor) -> tuple[Logprobs, ...]:
    top = picked.shape[1] // 2
    return tuple(
        Logprobs(chosen, tuple(zip(map(int, rest[top:]), rest[:top], strict=True)))
        for chosen, *rest in picked.tolist()
    )


def _mask(row: Tensor, place: RowContext, guide: Guide) -> None:
    drafts = place.unread.read(place.drafts) if place.unread else place.drafts
    if (allowed := guide.allowed(place.known, drafts)) is not None:
        mask = torch.frombuffer(bytearray(allowed), dtype=torch.uint8)
        row.masked_fill_(mask.to(row.device, non_blocking=True) == 0, -math.inf)


def _penalise(kernels: Kernels, row: Tensor, place: RowContext) -> None:
    """A token that comes twice is assigned twice, with the same value."""
    sampling, prompt = place.request.sampling, place.request.prompt
    output = [*place.known[len(prompt) :], *place.drafts]
    if (factor := sampling.repetition_penalty) != 1:
        seen = on_device(kernels, list({*prompt, *output}), place.unread)
        values = row[seen]
        row[seen] = torch.where(values > 0, values / factor, values * factor)
    frequency, presence = sampling.frequency_penalty, sampling.presence_penalty
    if output and (frequency or presence):
        seen = on_device(kernels, output, place.unread)
        counts = torch.zeros_like(row).index_add_(0, seen, row.new_ones(len(seen)))
        row[seen] -= (counts[seen].double() * frequency + presence).float()

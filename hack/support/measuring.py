"""What is measured of a model that has the device to itself."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from torch import Tensor

from specrelease_pod.depth.profile import Point
from specrelease_runtime.certify.profiler import Grid, Profiler
from specrelease_runtime.certify.surface import summarise
from specrelease_runtime.engine.proposer import Proposer
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.model.decoder import Model


def profile_now(target: LoadedTarget, proposer: Proposer | None) -> list[Point]:
    """A short profile."""
    profiler = Profiler(target, Grid.short(target))
    profiler.engine.use_proposer(proposer)
    for _ in profiler.run():
        pass
    return [cell.point for cell in summarise(profiler.samples).rounds]


def weight_bytes(model: Model) -> int:
    """The bytes held, counting tied embeddings once."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in _tensors(model.weights)}.values())


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif is_dataclass(value):
        for field in fields(value):
            yield from _tensors(getattr(value, field.name))

"""LoRA adapters' files, under one digest."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from specrelease_api.adapters import Adapter, Adapters
from specrelease_api.bundle import digest_of
from specrelease_pod.sealing import progress
from specrelease_pod.sealing.sources import Source, SourceError, locate, locate_sealed, verify

_CONFIG = "adapter_config.json"
_METADATA = (_CONFIG, "added_tokens.json")
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
"""In the order in which an engine looks for them."""
_AT_ONCE = 4


@dataclass(frozen=True)
class _Files(Source):
    weights: str = ""

    def weight_files(self) -> list[str]:
        return [self.weights]


def seal_adapters(adapters: Adapters) -> Adapters:
    if not adapters.lora:
        return adapters
    found = _each(adapters.lora, locate)
    pinned = (
        it.replace(revision=source.commit) if it.can_move else it
        for it, source in zip(adapters.lora, found, strict=True)
    )
    return adapters.replace(lora=tuple(pinned), digest=_digest(found))


def fetch_adapters(sealed: Adapters) -> list[Path]:
    """The folder of each, once all are as they were sealed."""
    found = _each(sealed.lora or (), locate_sealed)
    for source in found:
        source.download_weights()
    if found:
        verify(Source("an adapter", Path(), None), "adapters", sealed.digest, _digest(found))
    return [source.folder for source in found]


def _each(
    lora: Sequence[Adapter], find: Callable[[str, str | None, Sequence[str]], Source]
) -> list[Source]:
    def located(adapter: Adapter) -> Source:
        source = find(adapter.model, adapter.revision, _METADATA)
        source.read_json(_CONFIG)
        # The hub is asked only for what the cache lacks, so that an outage stops no pod.
        names = [_WEIGHTS[0]] if (source.folder / _WEIGHTS[0]).exists() else source.file_names()
        if not (weights := next((it for it in _WEIGHTS if it in names), None)):
            raise SourceError(f"the adapter {adapter.name} has no {_WEIGHTS[0]} in {adapter.model}")
        progress.advance()
        return _Files(source.name, source.folder, source.commit, source.listing, weights)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(located, lora))


def _digest(sources: Sequence[Source]) -> str:
    return digest_of([[it.weights_digest(), it.digest(_METADATA)] for it in sources])

"""An EAGLE-3 head's `config.json`, in either published layout, and the target that it fits.

The layouts are those of EAGLE and SpecForge, and of speculators. Only the second names its
verifier, so a head in the first passes for any target of the right shape. It then drafts badly,
which is for the gate to find.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from specrelease_pod.model_config import (
    Architecture,
    ModelConfig,
    ModelConfigError,
    UnsupportedModelError,
    count_in,
    number_in,
    parse_config,
)

_REPOSITORY = re.compile(r"\w[\w.-]*/([\w.-]+)")
_TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class HeadConfig:
    layer: ModelConfig
    """Its one decoder layer. The vocabulary is the target's."""
    scored_tokens: int
    """How many of the target's tokens it can draft."""
    target_hidden_size: int
    taps: tuple[int, ...] | None
    """It reads the target's state after so many layers."""
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool
    logit_scale: float
    target_name: str | None
    target_architectures: tuple[str, ...]

    def taps_in(self, target: ModelConfig) -> tuple[int, ...]:
        return tuple(sorted(self.taps or (2, target.layers // 2, target.layers - 3)))

    def misfits(self, target: ModelConfig, name: str = "") -> Iterator[str]:
        """Each way in which it was made for another target. `name` is a repository or a folder."""
        if self.target_hidden_size != target.hidden_size:
            yield f"hidden_size {self.target_hidden_size}, not {target.hidden_size}"
        if self.layer.vocab_size != target.vocab_size:
            yield f"vocab_size {self.layer.vocab_size}, not {target.vocab_size}"
        taps = self.taps_in(target)
        if not 0 <= taps[0] <= taps[-1] <= target.layers:
            yield f"layers {list(taps)}, of a target with {target.layers}"
        if self.target_architectures and target.architecture not in self.target_architectures:
            yield f"architecture {self.target_architectures[0]}, not {target.architecture}"
        ours, theirs = _model_name(name), _model_name(self.target_name or "")
        if ours and theirs and not (ours.endswith(theirs) or theirs.endswith(ours)):
            yield f"model {self.target_name}, not {name}"


def is_head(document: Mapping[str, Any]) -> bool:
    kind = f"{document.get('architectures')} {document.get('speculators_model_type')}"
    return "eagle3" in kind.lower() or "draft_vocab_size" in document


def parse_head(document: Mapping[str, Any]) -> HeadConfig:
    """The defaults are vLLM's. Raises `ModelConfigError`."""
    kind = document.get("speculators_model_type")
    if kind not in (None, "eagle3") or not is_head(document):
        raise UnsupportedModelError(f"its config.json is of {kind or 'a model'}, not of EAGLE-3")
    fields = _object(document, "transformer_layer_config") if kind else document
    options = {**document, **_object(document, "eagle_config")}
    if options.get("use_aux_hidden_state") is False:
        raise UnsupportedModelError("use_aux_hidden_state: false is not supported")
    layer = parse_config({**fields, "architectures": [Architecture.LLAMA]})
    if layer.layers != 1:
        raise UnsupportedModelError(f"a head of {layer.layers} layers is not supported")
    if fields.get("layer_types") == ["sliding_attention"]:
        layer = replace(layer, windows=(count_in(fields, "sliding_window"),))
    taps = options.get(_TAPS) or None
    if taps and not (isinstance(taps, list) and all(type(it) is int for it in taps)):
        raise ModelConfigError(f"{_TAPS} must be a list of integers")
    target = _object(_object(document, "speculators_config"), "verifier")
    architectures = target.get("architectures")
    return HeadConfig(
        layer=layer,
        scored_tokens=count_in(document, "draft_vocab_size", layer.vocab_size),
        target_hidden_size=count_in(document, "target_hidden_size", layer.hidden_size),
        taps=tuple(taps) if taps else None,
        norm_before_residual=bool(document.get("norm_before_residual", bool(kind))),
        norm_before_fc=bool(options.get("norm_before_fc")),
        fc_norm=bool(document.get("fc_norm")),
        norm_output=bool(document.get("norm_output")),
        logit_scale=number_in(fields, "logit_scale", 1.0),
        target_name=str(target.get("name_or_path") or "") or None,
        target_architectures=tuple(architectures) if isinstance(architectures, list) else (),
    )


def _object(document: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(value := document.get(name) or {}, Mapping):
        raise ModelConfigError(f"{name} must be a JSON object")
    return value


def _model_name(name: str) -> str:
    """Without its owner, since a mirror has another. A folder's name says nothing."""
    found = _REPOSITORY.fullmatch(name)
    return re.sub(r"[\W_]", "", found[1]).lower() if found else ""

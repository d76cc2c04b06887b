"""Reading a folder of safetensors, one tensor at a time. No code in it is ever run."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specrelease_pod.model_config import ModelConfig, parse_config

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


class CheckpointError(ValueError):
    """The folder is not a whole checkpoint. The message names the file or the tensor."""


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: ModelConfig = parse_config(self._json("config.json"))
        self._files = {name: path for path in self._shards() for name in _tensor_names(path)}

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Map one tensor. The file is opened anew, so that its pages leave with the tensor."""
        if name not in self._files:
            raise CheckpointError(f"the checkpoint in {self.folder} has no tensor {name}")
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise CheckpointError(
                f"tensor {name} is {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        if tensor.dtype not in DTYPES.values():
            raise CheckpointError(f"tensor {name} is {tensor.dtype}; use {', '.join(DTYPES)}")
        return tensor

    def _shards(self) -> list[Path]:
        if (self.folder / _SINGLE).exists():
            return [self.folder / _SINGLE]
        if not (self.folder / _INDEX).exists():
            raise CheckpointError(
                f"{self.folder} has neither {_SINGLE} nor {_INDEX}; only safetensors are loaded"
            )
        weight_map = self._json(_INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{_INDEX} has no weight_map")
        for name in weight_map.values():
            if not isinstance(name, str) or Path(name).name != name:
                raise CheckpointError(f"{_INDEX} names {name!r}, which is not a file beside it")
        return [self.folder / name for name in sorted(set(weight_map.values()))]

    def _json(self, name: str) -> dict[str, Any]:
        try:
            document = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {self.folder / name}: {error}") from error
        if not isinstance(document, dict):
            raise CheckpointError(f"{self.folder / name} must hold a JSON object")
        return document


def _tensor_names(path: Path) -> list[str]:
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error

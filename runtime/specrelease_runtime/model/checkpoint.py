"""Reading a folder of weights, one tensor at a time. No code in it is ever run."""

import json
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specrelease_pod.model_config import ModelConfig, parse_config

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_PICKLED = "pytorch_model.bin"


class CheckpointError(ValueError):
    """The folder is not a whole checkpoint. The message names the file or the tensor."""


class TensorFiles:
    def __init__(self, folder: Path, *, may_be_pickled: bool = False) -> None:
        """The first EAGLE-3 heads were published in torch's own format alone."""
        self.folder = folder
        self._files: dict[str, Path] = {}
        self._unpickled: dict[str, Tensor] = {}
        found = [name for name in (_SINGLE, _INDEX, _PICKLED) if (folder / name).exists()]
        if may_be_pickled and found == [_PICKLED]:
            self._unpickled = _unpickle(folder / _PICKLED)
        else:
            self._files = {name: path for path in self._shards() for name in _tensor_names(path)}

    def __contains__(self, name: str) -> bool:
        return name in self._files or name in self._unpickled

    def read(self, name: str, shape: tuple[int, ...], *, integers: bool = False) -> Tensor:
        """Map one tensor. The file is opened anew, so that its pages leave with the tensor."""
        if name not in self:
            raise CheckpointError(f"the checkpoint in {self.folder} has no tensor {name}")
        if (tensor := self._unpickled.get(name)) is None:
            with safe_open(self._files[name], "pt") as file:
                tensor = cast(Tensor, file.get_tensor(name))
        if tensor.shape != shape:
            raise CheckpointError(
                f"tensor {name} is {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        if integers:
            return tensor.long()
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
        weight_map = self.read_json(_INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{_INDEX} has no weight_map")
        for name in weight_map.values():
            if not isinstance(name, str) or Path(name).name != name:
                raise CheckpointError(f"{_INDEX} names {name!r}, which is not a file beside it")
        return [self.folder / name for name in sorted(set(weight_map.values()))]

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            document = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {self.folder / name}: {error}") from error
        if not isinstance(document, dict):
            raise CheckpointError(f"{self.folder / name} must hold a JSON object")
        return document


class Checkpoint(TensorFiles):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: ModelConfig = parse_config(self.read_json("config.json"))
        super().__init__(folder)


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception:  # Torch raises nothing narrower, and advises running the file's code.
        tensors = None
    if not isinstance(tensors, dict):
        raise CheckpointError(f"cannot read {path} as tensors alone")
    return {name: it.detach() for name, it in tensors.items() if isinstance(it, Tensor)}


def _tensor_names(path: Path) -> list[str]:
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error

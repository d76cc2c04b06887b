"""LoRA adapters of random weights, in PEFT's layout."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

_RANK = 8


def write_adapter(folder: Path, seed: int, *, inputs: int, outputs: int, layers: int) -> Path:
    """For the attention's output, and strong enough to change a tiny model's greedy text."""
    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    random, shapes = np.random.default_rng(seed), {"A": (_RANK, inputs), "B": (outputs, _RANK)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": (
            random.normal(0, 0.3, shape).astype(np.float32)
        )
        for layer in range(layers)
        for half, shape in shapes.items()
    }
    save_file(tensors, file := folder / "adapter_model.safetensors")
    file.chmod(0o644)
    return folder

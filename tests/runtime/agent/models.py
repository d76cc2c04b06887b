from safetensors.torch import load_file, save_file

from tests.runtime.tiny import SPECIAL_TOKENS, write_checkpoint

_PRINTABLE = 94


def write_ascii_checkpoint(folder, **options):
    """A tiny model whose greedy output is ASCII: llama.cpp fails a reply that is not UTF-8."""
    file = write_checkpoint(folder, **options) / "model.safetensors"
    tensors, first = load_file(file), len(SPECIAL_TOKENS)
    tensors["lm_head.weight"][:first] = tensors["lm_head.weight"][first + _PRINTABLE :] = 0
    save_file(tensors, file, {"format": "pt"})
    return folder

from safetensors.torch import load_file, save_file

from hack.support.tiny import SPECIAL_TOKENS, write_checkpoint


def write_ascii_checkpoint(folder, characters=94, **options):
    """A tiny model whose greedy output is ASCII: llama.cpp fails a reply that is not UTF-8."""
    file = write_checkpoint(folder, **options) / "model.safetensors"
    tensors, first = load_file(file), len(SPECIAL_TOKENS)
    tensors["lm_head.weight"][:first] = tensors["lm_head.weight"][first + characters :] = 0
    save_file(tensors, file, {"format": "pt"})
    return folder

"""Downloads models into the user's Hugging Face cache: the one process on the host's network.
It fetches llama.cpp in the same way, under its package's name.

Its standard input is a socket to the node agent, which carries lines of JSON. It first says where
the cache is, then answers each `[model, revision]` with `[model, revision, error]`.
"""

import json
import socket
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from specrelease_sandbox import programs


def fetch(model: str, revision: str | None) -> None:
    if model in programs.LLAMA_CPP:
        programs.ensure(programs.LLAMA_CPP)
        return
    download = partial(
        snapshot_download,
        model,
        revision=revision,
        allow_patterns=["*.json", "*.safetensors", "*.jinja"],
        ignore_patterns=["*/*"],
    )
    with suppress(LocalEntryNotFoundError):
        if is_whole(Path(str(download(local_files_only=True)))):
            return
    download()


def is_whole(snapshot: Path) -> bool:
    """The cache also holds snapshots of which only a tokenizer or some shards were ever wanted."""
    index = snapshot / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"].values() if index.exists() else []
    needed = {"config.json", "tokenizer.json", *(shards or ["model.safetensors"])}
    return all((snapshot / name).exists() for name in needed)


def main() -> None:
    disable_progress_bars()
    agent = socket.socket(fileno=0)
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            agent.sendall(json.dumps(message).encode() + b"\n")

    def answer(model: str, revision: str | None) -> None:
        try:
            fetch(model, revision)
        except Exception as error:  # Whatever it was, the pods must not wait for ever.
            send([model, revision, f"{type(error).__name__}: {error}"[:500]])
        else:
            send([model, revision, None])

    cache = Path(constants.HF_HUB_CACHE).absolute()
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)  # So that pods see what arrives later.
    send(str(cache))
    for line in agent.makefile():
        threading.Thread(target=answer, args=json.loads(line), daemon=True).start()


if __name__ == "__main__":
    main()

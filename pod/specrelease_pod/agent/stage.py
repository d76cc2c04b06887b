"""The init container: it checks a pod's models against the seal, and gives llama.cpp its files."""

import json
import os
import shutil
import sys
from pathlib import Path

from specrelease_api import pod
from specrelease_api.bundle import Bundle, Proposer, Target
from specrelease_api.engines import driver_of
from specrelease_api.engines.llama_cpp import CONVERTED_FILE, gguf_file
from specrelease_pod.agent.special_tokens import special_tokens
from specrelease_pod.sealing.adapters import fetch_adapters
from specrelease_pod.sealing.convert import Unconvertible, write_gguf
from specrelease_pod.sealing.sources import SourceError
from specrelease_pod.sealing.stock import fetch_verified
from specrelease_pod.serving.chat import TextError


def stage(sealed: Bundle, folder: Path, *, speculative: bool) -> None:
    parts: dict[str, Target | Proposer] = {"target": sealed.target}
    if speculative and sealed.proposer.model:
        parts["draft"] = sealed.proposer
    reads_gguf = driver_of(sealed).reads_gguf
    for role, part in parts.items():
        # The other engines download for themselves, at the commit that was sealed.
        if reads_gguf or part.revision is None:
            source = fetch_verified(sealed, part)
            if reads_gguf:
                _provide(folder / role, source, part)
    if adapters := sealed.adapters:
        for (adapter, path), source in zip(
            adapters.in_pod(), fetch_adapters(adapters), strict=True
        ):
            if not adapter.is_local:
                link = folder / Path(path).relative_to(pod.MODELS_FOLDER)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(source)


def copy_shim(folder: Path) -> None:
    """Under its own package's name, with the few modules that it imports."""
    package, copy = Path(__file__).parent.parent, folder / "specrelease_pod"
    shutil.copytree(
        package / "shim",
        copy / "shim",
        ignore=shutil.ignore_patterns("__pycache__"),
        dirs_exist_ok=True,
    )
    for module in ("__init__", "fault", "permit", "records"):
        shutil.copyfile(package / f"{module}.py", copy / f"{module}.py")


def _provide(folder: Path, source: Path, part: Target | Proposer) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    if gguf_file(part):
        folder.unlink(missing_ok=True)
        folder.symlink_to(source)
        return
    folder.mkdir(exist_ok=True)
    precision = part.dtype if isinstance(part, Target) else None
    rounded = part.quantization not in (None, "none")
    write_gguf(source, folder / CONVERTED_FILE, "q8_0" if rounded else precision or "float16")


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        bundle = Bundle.model_validate_json(Path(pod.SEAL_FILE).read_bytes())
        if shim := os.environ.get(pod.SHIM_VARIABLE):
            copy_shim(Path(shim))
        has_proposer = bool(shim) or pod.SPECULATIVE_VARIABLE in os.environ
        stage(bundle, Path(pod.MODELS_FOLDER), speculative=has_proposer)
        tokens = json.dumps(special_tokens(bundle))
        Path(pod.STATE_FOLDER, pod.SPECIAL_TOKENS_FILE).write_text(tokens)
    except (SourceError, TextError, Unconvertible) as error:
        sys.exit(str(error))

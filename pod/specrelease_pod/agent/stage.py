"""The init container: it checks models against the seal, and fetches what an engine cannot."""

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
    driver = driver_of(sealed)
    for role, part in parts.items():
        if driver.reads_gguf:
            _provide(folder / role, fetch_verified(sealed, part), part)
        elif role == "draft" and not driver.pins_drafts:
            _link(folder / role, fetch_verified(sealed, part))
        elif part.revision is None:  # Otherwise the engine downloads the sealed commit.
            fetch_verified(sealed, part)
    if adapters := sealed.adapters:
        for (adapter, path), source in zip(
            adapters.in_pod(), fetch_adapters(adapters), strict=True
        ):
            if not adapter.is_local:
                _link(folder / Path(path).relative_to(pod.MODELS_FOLDER), source)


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


def _link(link: Path, source: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(source)


def _provide(folder: Path, source: Path, part: Target | Proposer) -> None:
    if gguf_file(part):
        _link(folder, source)
        return
    folder.mkdir(parents=True, exist_ok=True)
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

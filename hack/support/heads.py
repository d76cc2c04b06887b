"""A small EAGLE-3 head for a real target, trained once and kept in the user's cache."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from hack.support import ROOT
from specrelease_sandbox.home import locked

_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "specrelease" / "heads"


def trained_head(target: str, prompts: Sequence[str] = ()) -> Path:
    """On the built-in prompts, which for SmolLM2-135M takes about four minutes of one core. A few
    others are learnt by heart, to 48 tokens."""
    script = (ROOT / "hack/scripts/train_eagle3.py").read_bytes()
    folder = _CACHE / hashlib.sha256(script + "".join([target, *prompts]).encode()).hexdigest()[:16]
    with locked(folder.with_suffix(".lock")):  # Another run may be training the same one.
        if not folder.exists():
            _train(partial := folder.with_suffix(".part"), target, prompts)
            partial.rename(folder)
    return folder


def _train(folder: Path, target: str, prompts: Sequence[str]) -> None:
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "hack.scripts.train_eagle3", folder, "--target", target]
    if prompts:
        workload = folder / "prompts.jsonl"
        workload.write_text("\n".join(json.dumps({"prompt": it}) for it in prompts))
        command += ["--workload", workload, "--tokens=48", "--epochs=25"]
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True)

"""A small EAGLE-3 head for a real target, trained once and kept in the user's cache."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from hack.support import ROOT

_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "specrelease" / "heads"


def trained_head(target: str) -> Path:
    """On the built-in prompts. For SmolLM2-135M that takes about four minutes of one core."""
    script = (ROOT / "hack/scripts/train_eagle3.py").read_bytes()
    folder = _CACHE / hashlib.sha256(script + target.encode()).hexdigest()[:16]
    if not folder.exists():
        partial = folder.with_suffix(".part")
        command = [sys.executable, "-m", "hack.scripts.train_eagle3", partial, "--target", target]
        subprocess.run(list(map(str, command)), cwd=ROOT, check=True)
        partial.rename(folder)
    return folder

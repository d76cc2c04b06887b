"""The identity of the kernels, which a sealed bundle records."""

import hashlib
from pathlib import Path

_SOURCE_SUFFIXES = {".c", ".h", ".py"}


def kernel_build(root: Path = Path(__file__).parent) -> str:
    """Return `sha256:...` over the names and contents of the kernels' source files."""
    sources = {
        path.relative_to(root).as_posix(): path
        for path in root.rglob("*")
        if path.suffix in _SOURCE_SUFFIXES
    }
    digest = hashlib.sha256()
    for name in sorted(sources):
        digest.update(name.encode() + b"\0" + hashlib.sha256(sources[name].read_bytes()).digest())
    return f"sha256:{digest.hexdigest()}"

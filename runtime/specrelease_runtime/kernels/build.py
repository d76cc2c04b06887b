"""The identity of the kernels, which a sealed bundle records."""

import hashlib
from pathlib import Path

_KERNELS = Path(__file__).parent


def kernel_build(root: Path = _KERNELS) -> str:
    """Return `sha256:...` over the names and contents of the kernels' source files."""
    return f"sha256:{_digest(root, {'.c', '.h', '.py'})}"


def c_source_digest() -> str:
    """Compiled into the C library, so that one left over from other sources is never used."""
    return _digest(_KERNELS, {".c", ".h"})


def _digest(root: Path, suffixes: set[str]) -> str:
    names = [
        path.relative_to(root).as_posix() for path in root.rglob("*") if path.suffix in suffixes
    ]
    digest = hashlib.sha256()
    for name in sorted(names):
        digest.update(name.encode() + b"\0" + hashlib.sha256((root / name).read_bytes()).digest())
    return digest.hexdigest()

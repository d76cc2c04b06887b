"""A checkpoint as a GGUF file, by the converter that pods use."""

import hashlib
import os
from pathlib import Path

from specrelease_pod.sealing.convert import write_gguf

_PRECISIONS = {"F16": "float16", "BF16": "bfloat16", "Q8_0": "q8_0"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "specrelease" / "gguf"


def gguf_of(folder, kind):
    """`kind` is one of ggml's types, such as F16 or Q8_0. The file is written once."""
    path = CACHE / f"{hashlib.sha256(bytes(folder)).hexdigest()[:16]}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        write_gguf(folder, partial := path.with_suffix(".part"), _PRECISIONS[kind])
        partial.rename(path)
    return path

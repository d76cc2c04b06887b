import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from specrelease_runtime.kernels import gpu

pytest.importorskip("triton")

# The shared memory that a block may have. Some chips that run sm_80 code have only 99 KiB.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def test_every_triton_kernel_compiles_for_ampere_and_hopper_and_fits_them(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    script = Path(__file__).with_name("compile_ahead.py")
    processes = {
        capability: subprocess.Popen(
            [sys.executable, script, str(capability)], stdout=subprocess.PIPE
        )
        for capability in SHARED_BYTES
    }
    outputs = {capability: process.communicate()[0] for capability, process in processes.items()}
    for capability, output in outputs.items():
        assert processes[capability].returncode == 0
        names, shared = zip(*json.loads(output), strict=True)
        assert set(names) == set(re.findall(r"def (\w+_kernel)\(", sources))
        assert max(shared) <= SHARED_BYTES[capability]

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from specrelease_runtime.kernels import build


@pytest.mark.parametrize("source", ["c/linear.h", "c/pool.c", "gpu/attention.py"])
def test_the_build_follows_the_sources_and_nothing_else(tmp_path, source):
    compiled = shutil.ignore_patterns("*.so", "__pycache__")
    copy = shutil.copytree(Path(build.__file__).parent, tmp_path / "elsewhere", ignore=compiled)
    assert build.kernel_build(copy) == build.kernel_build()
    (copy / source).write_text((copy / source).read_text() + "\n")
    assert build.kernel_build(copy) != build.kernel_build()


def test_sealing_needs_no_torch():
    script = """
import sys
from specrelease_runtime.kernels import acceptance, build, noise
from specrelease_runtime.model import batch
from specrelease_pod import model_config
print(build.kernel_build()[:7], "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "sha256: False\n"


def test_the_kernels_are_those_that_stored_profiles_pin():
    """Any edit under `kernels/`, even of a comment, makes users measure their profiles again."""
    released = "11f70ed52e3bcbe4654f7f94fc7c262793798a7d6725158531402c3bfa2cd3e2"
    assert build.kernel_build() == f"sha256:{released}"

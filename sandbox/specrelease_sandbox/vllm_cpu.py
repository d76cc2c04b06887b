"""vLLM for this processor, in an environment of its own in the user's cache.

Its wheel holds no CPU kernels, so those that a dense model needs are compiled from its source.
"""

import hashlib
import io
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from urllib.request import urlopen

from specrelease_sandbox import linux, programs
from specrelease_sandbox.errors import SandboxError

VERSION = "0.33.0"  # Later ones need triton-cpu, which is not on PyPI.
NAME = f"vllm=={VERSION}"
ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "NUMBA_NUM_THREADS": "1",  # Or the n-gram proposer undoes OMP_NUM_THREADS.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A worker of its own would spin on a second core.
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONPATH": "",  # As in its image, nothing of ours can be imported.
}
_SOURCE = (
    "https://files.pythonhosted.org/packages/f7/25/"
    f"aa5684e9c59d6fc75f78926b7f15e8d9adc7de2d9e6e7575b80776ad8169/vllm-{VERSION}.tar.gz"
)
_SOURCE_SHA256 = "f4c33c2503d52bb411146afa9618a4f48bed68912f617e6803ac8d76e4c74112"
_PINS = ("torch==2.13.0", "numba==0.65.0", "apache-tvm-ffi==0.1.11")
_ALONE = ("xgrammar==0.2.8", NAME)  # What these ask for is for GPUs.
_HEAD_SIZES = [64]
_KERNELS = "cpu_attn cpu_isa utils spec_decode_utils sampling_kernels activation layernorm"
_KERNELS += " pos_encoding torch_bindings"
_UNBUILT = "dnn|quant|moe|mla|mamba|conv1d|selective_state|delta_rule|gdn"
_FLAGS = "-std=c++20 -O2 -shared -fPIC -fopenmp -mavx2 -mfma -mf16c -w -DVLLM_CPU_EXTENSION"
_FLAGS += " -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C"


def folder() -> Path:
    return programs.folder((*_PINS, *_ALONE, sys.base_prefix, sysconfig.get_python_version()))


def ensure() -> Path:
    """The folder that holds `vllm` and its `python`."""
    return programs.once(folder(), _install)


def _install(prefix: Path) -> None:
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        raise SandboxError("vLLM in the sandbox needs an x86-64 processor and g++")
    _run(sys.executable, "-m", "venv", "--clear", prefix)
    pip = (prefix / "bin/pip", "install", "--quiet")
    with tempfile.TemporaryDirectory() as scratch:
        source = _unpack(Path(scratch))
        needs = source / "requirements/common.txt"
        needs.write_text(re.sub(r"(?m)^xgrammar.*", "", needs.read_text()))
        _run(*pip, *_PINS, "--requirement", needs)
        _run(*pip, "--no-deps", *_ALONE)
        _compile(source / "csrc", next(prefix.glob("lib/*/site-packages")))


def _unpack(scratch: Path) -> Path:
    with urlopen(_SOURCE, timeout=180) as reply:
        packed = reply.read()
    if hashlib.sha256(packed).hexdigest() != _SOURCE_SHA256:
        raise SandboxError(f"{_SOURCE} does not have the expected digest")
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        wanted = [it for it in archive if re.match(r"[^/]+/(csrc|requirements)/", it.name)]
        archive.extractall(scratch, wanted)
    return scratch / f"vllm-{VERSION}"


def _compile(csrc: Path, packages: Path) -> None:
    generator, bindings = (
        csrc / "cpu/generate_cpu_attn_dispatch.py",
        csrc / "cpu/torch_bindings.cpp",
    )
    sizes = re.sub(r"(?m)^(HEAD_DIMS_32 =).*", rf"\1 {_HEAD_SIZES}", generator.read_text())
    generator.write_text(re.sub(r"(?m)^(HEAD_DIMS_16 =).*", r"\1 []", sizes))
    runpy.run_path(str(generator))["main"]()
    registration = rf'(?s)ops\.(def|impl)\(\s*"\w*({_UNBUILT}).*?\);\n'
    bindings.write_text(re.sub(registration, "\n", bindings.read_text()))
    # As one unit, torch's headers are read once, which is six times as fast.
    unit = csrc / "unit.cpp"
    unit.write_text("".join(f'#include "cpu/{name}.cpp"\n' for name in _KERNELS.split()))
    torch, library = packages / "torch", packages / "vllm/_C_AVX2.abi3.so"
    headers = torch / "include", torch / "include/torch/csrc/api/include"
    includes = [f"-I{it}" for it in (csrc, *headers, sysconfig.get_path("include"))]
    links = f"-L{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10"
    _run("g++", *_FLAGS.split(), *includes, unit, *links, "-o", library)
    for name in ("_C", "_C_AVX512"):  # It imports the one that the processor could run.
        (link := library.with_name(f"{name}.abi3.so")).unlink(missing_ok=True)
        link.symlink_to(library.name)


def _run(*command: str | Path) -> None:
    # With our PYTHONPATH, pip would take what it finds there as installed.
    ended = subprocess.run(
        ["env", "-u", "PYTHONPATH", *command],
        capture_output=True,
        text=True,
        preexec_fn=linux.die_with_parent,
    )
    if ended.returncode:
        raise SandboxError(f"Cannot install vLLM: {ended.stderr.strip()[-400:]}")

"""The images: ours from the Dockerfile, and a vLLM and a pause image that need no registry."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hack.support import ROOT
from specrelease_sandbox import programs, vllm_cpu

OURS = ("operator", "agent", "runtime")
_SUITES = {"3.11": "bookworm", "3.13": "trixie"}
_PACKAGES = {"ip": "iproute2", "mke2fs": "e2fsprogs", "qemu-system-x86_64": "qemu-system-x86"}
_UNREAD = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*", "/usr/share/info/*")
_NOT_FOR_CPUS = (
    *("vllm/*/**/*.so", "vllm/*_stable_*.so", "vllm/_flash*.so", "vllm/vllm-rs"),
    *("torch/bin/*", "!torch/bin/torch_shm_manager", "torch/include", "torch/test", "pip"),
)
"""A gigabyte that an emulated node need not unpack."""
_INSPECT = """from vllm.model_executor.models.registry import ModelRegistry
ModelRegistry.models["LlamaForCausalLM"].inspect_model_cls()"""
_RECALL = """import os, shutil
known = os.path.expanduser("~/.cache/vllm/modelinfos")
shutil.copytree("/opt/modelinfos", known, dirs_exist_ok=True)"""


def need(*commands: str) -> None:
    missing = [_PACKAGES.get(it, it) for it in commands if not shutil.which(it)]
    if missing:
        sys.exit(f"Install these first: apt-get install {' '.join(missing)}")


def buildah(*arguments: str | Path) -> str:
    done = subprocess.run(["buildah", *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"buildah {arguments[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout.strip()


def size_of(image: str) -> str:
    return buildah("images", "--format={{.Size}}", image)


def base() -> str:
    """Debian with this Python's version, for which the cached vLLM was built."""
    python = sysconfig.get_python_version()
    if python not in _SUITES:
        return f"docker.io/library/python:{python}-slim"
    name = f"localhost/specrelease-base:{_SUITES[python]}"
    if not _exists(name):
        need("mmdebstrap")
        with tempfile.TemporaryDirectory() as scratch:
            options = ["--quiet", "--variant=apt", "--include=python3-venv,ca-certificates"]
            options += [f"--dpkgopt=path-exclude={it}" for it in _UNREAD]
            root = f"{scratch}/root.tar"
            subprocess.run(["mmdebstrap", *options, _SUITES[python], root], check=True)
            container = buildah("from", "scratch")
            buildah("add", container, root, "/")
            buildah("commit", "--rm", container, name)
    return name


@contextmanager
def build_flags() -> Iterator[list[str]]:
    """Steps run in a chroot, so that no container runtime is needed."""
    with tempfile.TemporaryDirectory() as scratch:
        yield [f"--build-arg=BASE={base()}", "--isolation=chroot", *_pip_settings(Path(scratch))]


def build(context: Path, name: str, *flags: str) -> str:
    """Returns the image's ID."""
    with build_flags() as usual:
        buildah("build", "--layers", f"--tag={name}", *usual, *flags, context)
    return buildah("images", "--format={{.ID}}", name)


def ours(part: str, *flags: str) -> str:
    build(ROOT, name := f"localhost/specrelease-{part}:check", f"--target={part}", *flags)
    return name


def pause() -> str:
    with tempfile.TemporaryDirectory() as scratch:
        source, program = "int pause(void); int main() { pause(); }", Path(scratch, "pause")
        subprocess.run(
            ["cc", "-static", "-xc", "-", "-o", program], input=source.encode(), check=True
        )
        settings = ['--entrypoint=["/pause"]', "--user=65535"]
        return _assemble(
            "localhost/specrelease-test-pause", "scratch", settings, [(program, "/pause")]
        )


def vllm() -> str:
    """Like vLLM's own image it runs as root. It starts only with its own PYTHONPATH."""
    prefix = vllm_cpu.ensure().parent
    if _exists(name := f"localhost/specrelease-test-vllm:{prefix.name[-12:]}"):
        return name
    packages = next(prefix.glob("lib/*/site-packages"))
    variables = vllm_cpu.ENV | {"PYTHONPATH": "/opt/vllm", "PATH": "/usr/local/bin:/usr/bin:/bin"}
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "vllm")
        _, _, body = (prefix / "bin/vllm").read_text().partition("\n")
        program.write_text(f"#!/usr/bin/env python3\n{_RECALL}\n{body}")
        # vLLM otherwise imports itself once more to learn this, which takes minutes when emulated.
        env = vllm_cpu.ENV | {"VLLM_CACHE_ROOT": scratch, "PATH": os.defpath}
        subprocess.run([prefix / "bin/python", "-c", _INSPECT], env=env, check=True)
        program.chmod(0o755)
        settings = [f"--env={name}={value}" for name, value in variables.items()]
        (ignored := Path(scratch, "ignored")).write_text("\n".join(_NOT_FOR_CPUS))
        most = f"--contextdir={packages}", f"--ignorefile={ignored}", packages, "/opt/vllm"
        files = [
            most,
            (program, "/usr/local/bin/vllm"),
            ("--chmod=755", f"{scratch}/modelinfos", "/opt/modelinfos"),
        ]
        return _assemble(name, base(), settings, files)


def _assemble(name: str, start: str, settings: list[str], copies: list[tuple]) -> str:
    if not _exists(name):
        container = buildah("from", start)
        for *flags, source, target in copies:
            buildah("copy", *flags, container, source, target)
        buildah("config", *settings, container)
        buildah("commit", "--rm", container, name)
    return name


def _exists(image: str) -> bool:
    return not subprocess.run(["buildah", "images", image], capture_output=True).returncode


def _pip_settings(scratch: Path) -> list[str]:
    """The build gets this machine's index, wheels and authorities, and keeps none of them."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    pairs = (line.partition("=") for line in reversed(listed.splitlines()))
    given = {key.rpartition(".")[2]: ast.literal_eval(value) for key, _, value in pairs}
    kept = {key: given[key] for key in ("index-url", "find-links", "cert") if key in given}
    lines = ["[global]", *(f"{key} = {value}" for key, value in kept.items())]
    (settings := scratch / "pip.conf").write_text("\n".join(lines))
    paths = [it for value in kept.values() for it in value.split() if it.startswith("/")]
    mounts = [f"{settings}:/etc/pip.conf", *(f"{it}:{it}" for it in paths)]
    return [f"--volume={it}:ro" for it in mounts]


def cache(name: str) -> Path:
    return programs.folder(()).with_name(name)

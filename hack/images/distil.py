"""Copies what one program needs from the build's root into a folder, which becomes its image.

That is Python, the environment, and the libraries that they link to: no shell and no package
manager. It deletes from the environment that runs it, so it is for the Dockerfile alone.
"""

import importlib
import pkgutil
import py_compile
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

PROGRAMS = {
    "operator": ["specrelease_operator"],
    "agent": [
        "specrelease_pod.agent",
        "specrelease_pod.sealing",
        "specrelease_runtime.kernels.build",  # For `specrelease_runtime.sealing`.
    ],
}
_UNUSED = ("specrelease_cli", "pip", "pip-*", "setuptools*", "pkg_resources", "*distutils*")
_OF_SCIPY = ("special", "linalg")
_UNCOPIED = {"__pycache__", "tests", "test", "ensurepip", "idlelib", "lib2to3", "pydoc_data"}
_SYSTEM = ("/etc/nsswitch.conf", "/etc/os-release", "/etc/ssl", "/usr/lib/ssl")
_PACKAGES, _STANDARD = (Path(sysconfig.get_path(it)) for it in ("purelib", "stdlib"))


def distil(program: str, image: Path) -> None:
    _prune()
    imported = _import_all(PROGRAMS[program])
    files = [*_files(Path(sys.prefix)), *_files(_STANDARD), Path(sys.executable).resolve()]
    files += _linked([it for it in files if ".so" in it.name or it == files[-1]])
    files += [it for path in _SYSTEM for it in _files(Path(path))]
    files += _describe_packages(files, image / "var/lib/dpkg/status.d")
    for file in files:
        _copy(file, image)
    # The root is read-only, so what is not compiled now would be at every start.
    for source in imported:
        py_compile.compile(
            str(image / source.resolve().relative_to("/")),
            dfile=str(source),
            doraise=True,
            invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
        )
    (image / "tmp").mkdir()
    (image / "tmp").chmod(0o1777)


def _prune() -> None:
    unused = [it for pattern in _UNUSED for it in _PACKAGES.glob(pattern)]
    unused += [it for it in _PACKAGES.glob("scipy/[a-z]*/") if it.name not in _OF_SCIPY]
    # Generated for every kind. We send plain requests.
    unused += _PACKAGES.glob("kubernetes/**/client/api/*_api.py")
    unused += [it for it in Path(sys.prefix, "bin").iterdir() if not it.name.startswith("python")]
    for path in set(unused):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _import_all(names: list[str]) -> list[Path]:
    """So the build fails if a library is missing, or was pruned. Returns each source file."""
    for name in names:
        folders = getattr(importlib.import_module(name), "__path__", [])
        for module in pkgutil.walk_packages(folders, f"{name}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    files = (vars(it).get("__file__") for name, it in [*sys.modules.items()] if name[:2] != "__")
    return [Path(it) for it in files if it and it.endswith(".py") and Path(it).exists()]


def _files(path: Path) -> Iterator[Path]:
    if path.is_symlink() or path.is_file():
        yield path
    elif path.is_dir() and path.name not in _UNCOPIED and not path.name.startswith("config-"):
        for child in path.iterdir():
            if child != _STANDARD / "site-packages":
                yield from _files(child)


def _linked(binaries: list[Path]) -> list[Path]:
    listed = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    return [Path(it) for it in set(re.findall(r"(/\S+) \(0x", listed))]


def _describe_packages(files: list[Path], folder: Path) -> list[Path]:
    """Where scanners look for Debian's packages. Returns their licences."""
    used = {it.resolve() for it in files}
    folder.mkdir(parents=True)
    licences = [*_files(Path("/usr/share/common-licenses"))]
    for listing in Path("/var/lib/dpkg/info").glob("*.list"):
        owned = (Path(it) for it in listing.read_text().splitlines())
        if any(it.is_file() and it.resolve() in used for it in owned):
            name = listing.stem.partition(":")[0]
            (folder / name).write_bytes(subprocess.check_output(["dpkg", "--status", listing.stem]))
            licences += _files(Path("/usr/share/doc", name, "copyright"))
    return licences


def _copy(path: Path, image: Path) -> None:
    """With every link on the way to it, such as /lib."""
    for step in (*reversed(path.parents), path):
        real = step.parent.resolve() / step.name if step.name != ".." else step.resolve()
        copy = image / real.relative_to("/")
        if copy.is_symlink() or copy.exists():
            continue
        if real.is_symlink():
            copy.symlink_to(real.readlink())
            _copy(real.parent / real.readlink(), image)
        elif real.is_dir():
            copy.mkdir()
        elif real.exists():
            shutil.copy2(real, copy)


if __name__ == "__main__":
    distil(sys.argv[1], Path(sys.argv[2]))

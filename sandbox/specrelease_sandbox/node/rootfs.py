"""A container's file system: the host's system folders, read-only, with volumes at any path.

The root is a tmpfs onto which the host's entries are bound. A folder on the way to a mount point
is remade in the same way, entry by entry, so that mount points are made in the tmpfs alone.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from specrelease_sandbox import linux

# Of the host's other files, a container sees only those that it needs.
_SYSTEM = {
    Path("/", it) for it in ("bin", "etc", "lib", "lib64", "nix", "opt", "sbin", "sys", "usr")
}
_OWN = tuple(map(Path, ("/dev", "/proc", "/run", "/tmp")))
_MOST_LINKS = 40
_DEVICES = ("full", "null", "random", "tty", "urandom", "zero")


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool
    is_scratch: bool = False  # Ours to make mount points in.


def uncovered(mounts: list[Mount], needed: Iterable[Path], home: Path) -> list[Mount]:
    """Mounts that bring in the needed paths which would be hidden, but never all of `home`."""
    covers = dict.fromkeys(_SYSTEM, False) | dict.fromkeys((Path("/"), *_OWN, home), True)
    covers |= {Path(mount.target): mount.is_scratch for mount in mounts}
    forms = {form for path in needed for form in _forms(path) if not home.is_relative_to(form)}
    restored = []
    for path in sorted(forms):
        nearest = next(parent for parent in (path, *path.parents) if parent in covers)
        if nearest != path and covers[nearest] and os.access(path, os.F_OK):
            restored.append(Mount(str(path), str(path), read_only=True))
            covers[path] = False
    return restored


def _forms(path: Path) -> Iterator[Path]:
    """The path, and each that its links lead through."""
    yield Path(os.path.realpath(path))
    for _ in range(_MOST_LINKS):
        yield path
        if not os.path.islink(path):  # noqa: PTH114  Path's raises where we may not look.
            return
        path = Path(os.path.normpath(Path(os.path.realpath(path.parent), path.readlink())))


def assemble(root: Path, mounts: list[Mount], needed: list[Path], *, read_only: bool) -> None:
    """Build the tree at `root`. The caller is in new mount and PID namespaces."""
    mounts = [mount._replace(target=str(_through_links(Path(mount.target)))) for mount in mounts]
    mounts += [Mount(f"/dev/{name}", f"/dev/{name}", read_only=False) for name in _DEVICES]
    home = Path.home().resolve()
    restored = uncovered(mounts, needed, home)
    # Python finds its library by where the links to its program lead.
    links = [it for it in restored if Path(it.source).is_symlink() and Path(it.source).is_file()]
    mounts += [it for it in restored if it not in links]

    linux.mount_tmpfs(root)
    _mirror(_SYSTEM, root, {home, *(Path(mount.target) for mount in mounts)})
    for folder in _OWN:
        _under(root, folder).mkdir()
    linux.mount_proc(root / "proc")
    (root / "dev/shm").mkdir()
    linux.mount_tmpfs(root / "dev/shm")
    (root / "dev/fd").symlink_to("/proc/self/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        (root / "dev" / name).symlink_to(f"/proc/self/fd/{number}")

    for mount in sorted(mounts, key=lambda mount: Path(mount.target)):
        _bind(Path(mount.source), _under(root, Path(mount.target)))
    for link in links:
        copy = _under(root, Path(link.target))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.symlink_to(Path(link.source).resolve())
    # Last, since one volume may hold the mount point of another.
    for mount in mounts:
        if mount.read_only:
            linux.make_read_only(_under(root, Path(mount.target)), recursive=False)
    if read_only:
        linux.make_read_only(root, recursive=False)


def _through_links(target: Path) -> Path:
    """Follow the host's links (/lib is one) in the parts that the container shares."""
    path = Path("/")
    for part in (path / target).parts[1:-1]:
        path /= part
        if any(map(path.is_relative_to, _SYSTEM)):
            path = Path(os.path.realpath(path))
    return path / target.name


def _mirror(entries: Iterable[Path], root: Path, targets: set[Path]) -> None:
    on_the_way = {parent for target in targets for parent in target.parents}
    for entry in set(entries) - targets:
        copy = _under(root, entry)
        # An entry may vanish, or be another user's mount that we may not even look at.
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if entry in on_the_way:
                copy.mkdir()
                _mirror(entry.iterdir(), root, targets)
            elif entry.is_symlink():
                copy.symlink_to(entry.readlink())
            elif entry.exists():
                _bind(entry, copy)
                linux.make_read_only(copy, recursive=True)


def _bind(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
    elif not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
    linux.bind(source, target)


def _under(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")

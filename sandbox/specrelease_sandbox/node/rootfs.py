"""A container's file system: the host's tree, read-only, with volumes at any path.

The root is a tmpfs onto which the host's entries are bound. A folder on the way to a mount point
is remade in the same way, entry by entry, so that mount points are made in the tmpfs alone.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from specrelease_sandbox import linux

# A container gets its own, and not the host's sockets, devices and scratch files.
_PRIVATE = tuple(map(Path, ("/dev", "/proc", "/run", "/tmp")))
_DEVICES = ("full", "null", "random", "tty", "urandom", "zero")


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool
    is_scratch: bool = False  # Ours to make mount points in.


def uncovered(mounts: list[Mount], needed: Iterable[Path]) -> list[Mount]:
    """Mounts that bring back the needed paths which a private folder or an emptyDir would hide."""
    covers = dict.fromkeys(_PRIVATE, True) | {Path(m.target): m.is_scratch for m in mounts}
    restored = []
    for path in sorted({form for each in needed for form in (each, Path(os.path.realpath(each)))}):
        nearest = next((parent for parent in (path, *path.parents) if parent in covers), None)
        if nearest and nearest != path and covers[nearest] and os.access(path, os.F_OK):
            restored.append(Mount(str(path), str(path), read_only=True))
            covers[path] = False
    return restored


def assemble(root: Path, mounts: list[Mount], needed: list[Path], *, read_only: bool) -> None:
    """Build the tree at `root`. The caller is in new mount and PID namespaces."""
    mounts = [mount._replace(target=str(_through_links(Path(mount.target)))) for mount in mounts]
    mounts += [Mount(f"/dev/{name}", f"/dev/{name}", read_only=False) for name in _DEVICES]
    mounts += uncovered(mounts, needed)

    linux.mount_tmpfs(root)
    _mirror(Path("/"), root, {*_PRIVATE, *(Path(mount.target) for mount in mounts)})
    for private in _PRIVATE:
        _under(root, private).mkdir(exist_ok=True)
    linux.mount_proc(root / "proc")
    (root / "dev/shm").mkdir()
    linux.mount_tmpfs(root / "dev/shm")
    (root / "dev/fd").symlink_to("/proc/self/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        (root / "dev" / name).symlink_to(f"/proc/self/fd/{number}")

    for mount in sorted(mounts, key=lambda mount: Path(mount.target)):
        _bind(Path(mount.source), _under(root, Path(mount.target)))
    # Last, since one volume may hold the mount point of another.
    for mount in mounts:
        if mount.read_only:
            linux.make_read_only(_under(root, Path(mount.target)), recursive=False)
    if read_only:
        linux.make_read_only(root, recursive=False)


def _through_links(target: Path) -> Path:
    """Follow the host's links (/var/run is one) in the parts that the container shares."""
    path = Path("/")
    for part in (path / target).parts[1:-1]:
        path /= part
        if not any(path.is_relative_to(private) for private in _PRIVATE):
            path = Path(os.path.realpath(path))
    return path / target.name


def _mirror(folder: Path, root: Path, targets: set[Path]) -> None:
    _under(root, folder).mkdir(exist_ok=True)
    on_the_way = {parent for target in targets for parent in target.parents}
    entries: list[Path] = []
    with suppress(PermissionError, NotADirectoryError):
        entries = [entry for entry in folder.iterdir() if entry not in targets]
    for entry in entries:
        copy = _under(root, entry)
        # An entry may vanish, or be another user's mount that we may not even look at.
        with suppress(FileNotFoundError, PermissionError):
            if entry in on_the_way:
                _mirror(entry, root, targets)
            elif entry.is_symlink():
                copy.symlink_to(entry.readlink())
            else:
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

"""The system calls that `os` lacks, in Python 3.11 or in builds made for older kernels."""

import ctypes
import enum
import os
import signal
import struct
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

# Calls added since Linux 5.1 have the same number on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _MOUNT_SETATTR = 424, 434, 442
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MS_NOSUID_NODEV_NOEXEC = 0xE
_MOUNT_ATTR_RDONLY = 1
_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1


class LinuxNamespace(enum.IntFlag):
    """Named as under /proc/PID/ns."""

    MNT = 0x00020000
    UTS = 0x04000000
    IPC = 0x08000000
    USER = 0x10000000
    PID = 0x20000000
    NET = 0x40000000


def _call(name: str, *arguments: int | bytes | None, about: object = None) -> int:
    widened = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    result: int = getattr(_libc, name)(*widened)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(about or name))
    return result


def unshare(namespaces: LinuxNamespace) -> None:
    _call("unshare", namespaces)


def enter(namespace_fd: int) -> None:
    _call("setns", namespace_fd, 0)


def become(uid: int, gid: int) -> None:
    """Enter a new user namespace in which the caller's own IDs read as these."""
    outer_uid, outer_gid = os.geteuid(), os.getegid()
    unshare(LinuxNamespace.USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {outer_uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {outer_gid} 1")


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def open_process(pid: int) -> int:
    """A descriptor that names this process even if its ID is reused, readable once it ends."""
    return _call("syscall", _PIDFD_OPEN, pid, 0, about="pidfd_open")


def signal_process(process_fd: int, number: int) -> None:
    _call("syscall", _PIDFD_SEND_SIGNAL, process_fd, number, None, 0, about="pidfd_send_signal")


def unshare_mounts() -> None:
    unshare(LinuxNamespace.MNT)
    _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)


def mount_proc(target: Path) -> None:
    _call("mount", b"proc", bytes(target), b"proc", _MS_NOSUID_NODEV_NOEXEC, None, about=target)


def mount_tmpfs(target: Path) -> None:
    _call("mount", b"tmpfs", bytes(target), b"tmpfs", 0, b"mode=755", about=target)


def bind(source: Path, target: Path) -> None:
    _call("mount", bytes(source), bytes(target), None, _MS_BIND | _MS_REC, None, about=source)


def make_read_only(target: Path, *, recursive: bool) -> None:
    change = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    flags = _AT_RECURSIVE if recursive else 0
    arguments = (_AT_FDCWD, bytes(target), flags, change, len(change))
    _call("syscall", _MOUNT_SETATTR, *arguments, about="mount_setattr")


def pivot_root(new_root: Path) -> None:
    os.chdir(new_root)
    _call("pivot_root", b".", b".")
    _call("umount2", b".", _MNT_DETACH)
    os.chdir("/")

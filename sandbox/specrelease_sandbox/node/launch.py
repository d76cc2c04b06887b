"""Starts a command in a new container, or in one that is running, and exits as it does.

It reads a `Launch` from standard input. On the descriptor that it is given, it writes the command's
process ID on one line, then the reason if the command could not be started.
"""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from specrelease_sandbox import linux
from specrelease_sandbox.linux import LinuxNamespace
from specrelease_sandbox.node import rootfs

START_FAILED = 128


class Launch(NamedTuple):
    command: list[str]
    env: dict[str, str]
    working_dir: str
    hostname: str
    uid: int
    gid: int
    network_fd: int
    root: str
    read_only: bool
    mounts: list[rootfs.Mount]
    needed: list[str]
    beside: int | None = None  # The process whose container to join, in place of making one.


def exit_code(returncode: int) -> int:
    """As containers report it, where a death by signal N is 128 + N."""
    return returncode if returncode >= 0 else 128 - returncode


def main(launch: Launch, report_fd: int) -> int:
    os.set_inheritable(report_fd, False)
    isolate = _create(launch) if launch.beside is None else _join(launch.beside)
    reported, reporting = os.pipe()
    if child := os.fork():
        os.write(report_fd, f"{child}\n".encode())
        os.close(report_fd)
        os.close(reporting)
        return exit_code(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    os.close(reporting)
    os.read(reported, 1)  # Returns once the parent has written its line.
    try:
        isolate()
        _execute(launch)
    except (OSError, ValueError) as error:
        os.write(report_fd, f"Cannot start {launch.command[0]}: {error}".encode())
    return START_FAILED


def _create(launch: Launch) -> Callable[[], None]:
    linux.enter(launch.network_fd)
    os.close(launch.network_fd)
    linux.unshare(LinuxNamespace.PID)

    def isolate() -> None:
        linux.unshare(LinuxNamespace.UTS | LinuxNamespace.IPC)
        socket.sethostname(launch.hostname)
        linux.unshare_mounts()
        mounts = [rootfs.Mount(*mount) for mount in launch.mounts]
        needed = [Path(path) for path in launch.needed]
        rootfs.assemble(Path(launch.root), mounts, needed, read_only=launch.read_only)
        linux.pivot_root(Path(launch.root))
        linux.become(launch.uid, launch.gid)

    return isolate


def _join(pid: int) -> Callable[[], None]:
    # The user namespace last, since it takes away the right to enter the others.
    kinds = ("net", "uts", "ipc", "pid", "mnt", "user")
    for fd in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
        linux.enter(fd)
    return lambda: None


def _execute(launch: Launch) -> None:
    linux.die_with_parent()
    os.setsid()
    os.chdir(launch.working_dir)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A signal that is ignored, as Python and nohup leave some, stays so across exec.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGQUIT, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(launch.command[0], launch.command, launch.env)


if __name__ == "__main__":
    # Not sys.exit: after joining a container, the interpreter's own files may be out of sight.
    os._exit(main(Launch(**json.load(sys.stdin)), int(sys.argv[1])))

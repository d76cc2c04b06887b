"""Runs a program with listening sockets handed over by systemd's socket activation protocol."""

import fcntl
import json
import os
import sys

_FIRST_FD = 3


def main(sockets: dict[str, int], command: list[str]) -> None:
    # By way of higher numbers, so that no socket lands on one that has yet to move.
    above = _FIRST_FD + len(sockets)
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, above) for fd in sockets.values()]
    for fd in sockets.values():
        os.close(fd)
    for position, fd in enumerate(moved, _FIRST_FD):
        os.dup2(fd, position)
    os.environ.update(
        LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(sockets)), LISTEN_FDNAMES=":".join(sockets)
    )
    os.execv(command[0], command)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])

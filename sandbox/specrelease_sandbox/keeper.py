"""The one process outside the namespace. It ends all inside when told to, or when its owner ends.

The kernel kills every process in a PID namespace when the first one dies, so one signal is enough
and nobody keeps a list of process IDs that could go stale.
"""

import enum
import os
import select
import signal
import sys
from pathlib import Path

from specrelease_sandbox import linux
from specrelease_sandbox.home import BootPlan, Home


class Order(enum.Enum):
    STOP = b"s"
    DETACH = b"d"


def main(home: Home) -> None:
    plan = BootPlan.load(home)
    linux.become(0, 0)
    linux.unshare(linux.LinuxNamespace.PID)
    keeper = linux.open_process(os.getpid())
    first = os.fork()
    if first == 0:
        linux.die_with_parent()
        if select.select([keeper], [], [], 0)[0]:
            return
        for fd in (keeper, plan.control_fd, plan.owner_fd):
            os.close(fd)

        from specrelease_sandbox import boot

        boot.main(home, plan)
        return

    for fd in (plan.ready_fd, *(door.fd for door in plan.doors.values())):
        os.close(fd)
    try:
        _wait_for_the_end(plan, linux.open_process(first))
    finally:
        os.kill(first, signal.SIGKILL)
        os.waitpid(first, 0)


def _wait_for_the_end(plan: BootPlan, first_fd: int) -> None:
    events = select.poll()
    for fd in (plan.control_fd, plan.owner_fd, first_fd):
        events.register(fd, select.POLLIN)
    detached = False
    # Orders come first: an owner that detaches goes on to exit at once.
    while plan.control_fd in dict(events.poll()):
        if os.read(plan.control_fd, 1) != Order.DETACH.value:
            return
        if not detached:
            events.unregister(plan.owner_fd)
            detached = True


if __name__ == "__main__":
    main(Home(Path(sys.argv[1])))

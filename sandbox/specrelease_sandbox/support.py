"""Whether this machine can run the sandbox, found by trying what it needs in a child process."""

import os
import subprocess
import sys
from pathlib import Path

from specrelease_sandbox import linux
from specrelease_sandbox.errors import SandboxError

_ELSEWHERE = (
    "Any other cluster will do (kind, minikube, k3d or a real one): build the images from the "
    "Dockerfile, point KUBECONFIG at the cluster and run\n"
    "  helm upgrade --install specrelease charts/specrelease "
    "-n specrelease-system --create-namespace"
)

# Each setting, and the value of it that denies namespaces to ordinary users.
_RESTRICTIONS = {
    "kernel.apparmor_restrict_unprivileged_userns": "1",
    "kernel.unprivileged_userns_clone": "0",
    "user.max_user_namespaces": "0",
}


class UnsupportedMachineError(SandboxError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The sandbox cannot run here: {reason}.\n{_ELSEWHERE}")


def require_support() -> None:
    if sys.platform != "linux":
        raise UnsupportedMachineError(f"it needs Linux namespaces, and this is {sys.platform}")
    trial = subprocess.run(
        [sys.executable, "-P", "-m", "specrelease_sandbox.support"], capture_output=True, text=True
    )
    if trial.returncode:
        causes = [*trial.stderr.strip().splitlines()[-1:], *_restrictions()]
        raise UnsupportedMachineError(
            "it needs Linux 5.12 or later with unprivileged user namespaces, bridges and veth "
            f"pairs ({'; '.join(causes)})"
        )


def _restrictions() -> list[str]:
    files = {name: Path("/proc/sys", *name.split(".")) for name in _RESTRICTIONS}
    return [
        f"sysctl {name} is {value}"
        for name, value in _RESTRICTIONS.items()
        if files[name].exists() and files[name].read_text().strip() == value
    ]


def _trial() -> int:
    linux.become(0, 0)
    linux.unshare(linux.LinuxNamespace.PID | linux.LinuxNamespace.NET)
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    from specrelease_sandbox.node.network import Network

    linux.unshare_mounts()
    linux.mount_proc(Path("/proc"))
    linux.make_read_only(Path("/proc"), recursive=True)
    Network().attach()
    return 0


if __name__ == "__main__":
    sys.exit(_trial())

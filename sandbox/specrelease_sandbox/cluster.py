"""The sandbox as its users see it: start it, stop it, and reach what runs in it."""

import errno
import os
import select
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from specrelease_sandbox import linux, programs, routes
from specrelease_sandbox.addresses import NODE_ADDRESS, PROMETHEUS_PORT
from specrelease_sandbox.errors import SandboxError, log_tail
from specrelease_sandbox.faults import Faults
from specrelease_sandbox.home import BootPlan, Door, Home, locked
from specrelease_sandbox.keeper import Order
from specrelease_sandbox.registry import Registry
from specrelease_sandbox.support import require_support
from specrelease_sandbox.tools import TOOLS, run_tool

_CHART_NAMESPACE = "specrelease-system"
_CHART_TIMEOUT = "3m"


class Sandbox:
    """A local Kubernetes cluster. Every `Sandbox` with the same home is the same cluster."""

    def __init__(self, home: Path | None = None, node: Sequence[str] = ()) -> None:
        """`node` is a command that brings a real node, in place of the stand-in."""
        self._node = list(node)
        self._home = Home(home.expanduser().resolve()) if home else Home.default()
        self._keeper: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        control = self._open_control()
        if control is not None:
            os.close(control)
        return control is not None

    @property
    def logs(self) -> Path:
        """The folder with the log of every program and container."""
        return self._home.logs

    @property
    def faults(self) -> Faults:
        self._require_running()
        return Faults(self._home)

    @property
    def prometheus_url(self) -> str:
        return self._door_url("prometheus")

    @property
    def gateway_url(self) -> str:
        """Traefik's port 80, for Gateways and for Ingresses of your own."""
        return self._door_url("web")

    def up(
        self,
        chart: Path | None,
        *,
        detach: bool,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Start the cluster and install the chart. Unless detached, it ends with this process.

        A cluster that is already running keeps its owner, and only has the chart upgraded.
        """
        require_support()
        if chart and not chart.exists():
            raise SandboxError(f"There is no chart at {chart}")
        folder = programs.fetch(progress)
        with locked(self._home.lock):
            if self.running:
                progress("The sandbox is already running")
                self._install(chart, progress)
                return
            try:
                progress("Starting the cluster")
                self._start(folder)
                self._install(chart, progress)
                # Only now, so that an `up` that is killed midway leaves nothing behind.
                if detach:
                    self._order(Order.DETACH)
            except BaseException:
                self._stop()
                raise

    def down(self) -> None:
        """End everything in the sandbox and discard its state. The logs stay."""
        if not self._home.run.exists():
            return
        self._order(Order.STOP)  # Makes an `up` in progress fail, and so give up the lock.
        with locked(self._home.lock):
            self._stop()

    def env(self) -> dict[str, str]:
        """KUBECONFIG, and the caller's PATH behind a folder that holds kubectl and helm."""
        self._require_running()
        tools = str(self._home.tools)
        others = [folder for folder in os.get_exec_path() if folder != tools]
        return {"KUBECONFIG": str(self._home.kubeconfig), "PATH": os.pathsep.join([tools, *others])}

    def url(self, name: str, namespace: str = "default", *, wait: float = 20) -> str:
        """A loopback URL for a release, once its Service exists. Its pods need not be ready."""
        self._require_running()
        return routes.release_url(self._home, name, namespace, wait)

    def push_image(self, image: str, source: Sequence[Path]) -> str:
        """Make containers of `image` import from these folders first. Returns its digest."""
        self._require_running()
        return Registry(self._home).push(image, source)

    def _door_url(self, name: str) -> str:
        self._require_running()
        return f"http://127.0.0.1:{BootPlan.load(self._home).doors[name].port}"

    def _start(self, folder: Path) -> None:
        home = self._home
        for stale in (home.run, home.logs):
            _remove(stale)
            stale.mkdir(mode=0o700)
        home.tools.mkdir()
        for tool in TOOLS:
            (home.tools / tool).symlink_to(folder / tool)
        os.mkfifo(home.control, 0o600)

        ready, ready_fd = os.pipe()
        with os.fdopen(ready, "rb") as readiness:
            self._spawn_keeper(folder, ready_fd)
            if not readiness.read(1):
                raise SandboxError(
                    f"The cluster did not start. {log_tail(home.logs / 'sandbox.log', 40)}"
                )

    def _spawn_keeper(self, folder: Path, ready_fd: int) -> None:
        home = self._home
        with ExitStack() as ours:
            inherited: list[int] = []

            def hand_over(fd: int) -> int:
                ours.callback(os.close, fd)
                inherited.append(fd)
                return fd

            def door() -> Door:
                listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
                return Door(port=listener.getsockname()[1], fd=hand_over(listener.detach()))

            BootPlan(
                programs=folder,
                node=self._node,
                ready_fd=hand_over(ready_fd),
                control_fd=hand_over(os.open(home.control, os.O_RDWR)),
                owner_fd=hand_over(linux.open_process(os.getpid())),
                doors={
                    name: door()
                    for name in ("api", "prometheus", "traefik", "web", *routes.ENTRY_POINTS)
                },
            ).save(home)
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "specrelease_sandbox.keeper", home.root],
                stdin=subprocess.DEVNULL,
                stdout=ours.enter_context((home.logs / "sandbox.log").open("ab")),
                stderr=subprocess.STDOUT,
                pass_fds=inherited,
                start_new_session=True,
            )

    def _install(self, chart: Path | None, progress: Callable[[str], None]) -> None:
        if chart is None:
            return
        progress("Installing the chart")
        release = ("specrelease", str(chart.resolve()), "-n", _CHART_NAMESPACE)
        options = ("--create-namespace", "--wait", f"--timeout={_CHART_TIMEOUT}")
        prometheus = f"--set=prometheus.url=http://{NODE_ADDRESS}:{PROMETHEUS_PORT}"
        try:
            run_tool(self._home, "helm", "upgrade", "--install", *release, *options, prometheus)
        except SandboxError as error:
            logs = sorted((self.logs / "pods").glob(f"{_CHART_NAMESPACE}_*.log"))
            raise SandboxError("\n".join([str(error), *map(log_tail, logs)])) from None

    def _stop(self) -> None:
        if (control := self._open_control()) is not None:
            with suppress(BrokenPipeError):
                os.write(control, Order.STOP.value)
            # The keeper is the FIFO's one reader, and the last process to end.
            hang_up = select.poll()
            hang_up.register(control, select.POLLERR)
            hang_up.poll()
            os.close(control)
        if self._keeper:
            self._keeper.wait()
            self._keeper = None
        _remove(self._home.run)

    def _order(self, order: Order) -> None:
        if (control := self._open_control()) is not None:
            with suppress(BrokenPipeError):
                os.write(control, order.value)
            os.close(control)

    def _open_control(self) -> int | None:
        if not self._home.control.exists():
            return None
        try:
            return os.open(self._home.control, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return None
            raise

    def _require_running(self) -> None:
        if not self.running:
            raise SandboxError(
                f"No sandbox is running in {self._home.root}. Start it with: specrelease sandbox up"
            )


def _remove(folder: Path) -> None:
    """Remove a tree, even where a pod has taken write permission from its folders."""
    for parent, names, _ in os.walk(folder):
        for child in (Path(parent, name) for name in names):
            if not child.is_symlink():
                child.chmod(0o700)
    if folder.exists():
        shutil.rmtree(folder)

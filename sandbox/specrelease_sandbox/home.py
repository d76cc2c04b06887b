"""Where a sandbox keeps its files, and the plan that `up` hands to its processes.

- `SPECRELEASE_SANDBOX` (`~/.local/state/specrelease`): The home of `specrelease sandbox`. Sandboxes
  with different homes run side by side.
"""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def default(cls) -> Self:
        if chosen := os.environ.get("SPECRELEASE_SANDBOX"):
            return cls(Path(chosen).expanduser().resolve())
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        return cls((state / "specrelease").resolve())

    @property
    def lock(self) -> Path:
        return self.root / "sandbox.lock"

    @property
    def run(self) -> Path:
        """All that a running sandbox writes, but for logs. `down` removes it."""
        return self.root / "sandbox-run"

    @property
    def logs(self) -> Path:
        """Kept until the next `up`."""
        return self.root / "sandbox-logs"

    @property
    def control(self) -> Path:
        """A FIFO that has a reader exactly as long as the sandbox runs."""
        return self.run / "control"

    @property
    def plan(self) -> Path:
        return self.run / "plan.json"

    @property
    def kubeconfig(self) -> Path:
        return self.run / "kubeconfig"

    @property
    def tools(self) -> Path:
        return self.run / "bin"

    @property
    def rules(self) -> Path:
        """Prometheus reads it if it is there."""
        return self.run / "rules.yaml"

    @property
    def pki(self) -> Path:
        return self.run / "pki"


@dataclass(frozen=True)
class Door:
    """A socket that listens on the host's loopback and is served from inside the namespace."""

    port: int
    fd: int


@dataclass(frozen=True)
class BootPlan:
    programs: Path
    doors: dict[str, Door]
    # Descriptors that the keeper inherits.
    control_fd: int
    owner_fd: int
    ready_fd: int
    node: list[str]
    """A command that brings a node, in place of the stand-in. It runs in the cluster's network."""

    def save(self, home: Home) -> None:
        home.plan.write_text(json.dumps(dataclasses.asdict(self), default=str))

    @classmethod
    def load(cls, home: Home) -> Self:
        fields = json.loads(home.plan.read_text())
        doors = {name: Door(**door) for name, door in fields["doors"].items()}
        return cls(**{"node": []} | fields | {"programs": Path(fields["programs"]), "doors": doors})


@contextmanager
def locked(path: Path) -> Iterator[None]:
    import fcntl  # Absent on Windows, which must get as far as being told so.

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield

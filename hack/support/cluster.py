"""A sandbox whose operator must leave no trouble in its log."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hack.support import ROOT
from specrelease_sandbox.cluster import Sandbox

CHART = ROOT / "charts/specrelease"
_TROUBLE = (
    "Traceback",
    "cannot write",
    "is forbidden: User",
    # The event loop and the interpreter speak only of what was left undone.
    '"logger": "asyncio"',
    '"logger": "py.warnings"',
)


@contextmanager
def checked_sandbox(home: Path, chart: Path = CHART) -> Iterator[Sandbox]:
    """The operator runs in it as a pod, under the chart's own service account."""
    sandbox = Sandbox(home)
    sandbox.up(chart, detach=False)
    try:
        yield sandbox
    finally:
        sandbox.down()
    assert_no_trouble(sandbox)


def assert_no_trouble(sandbox: Sandbox) -> None:
    paths = sandbox.logs.glob("pods/specrelease-system_*")
    lines = [line for path in paths for line in path.read_text().splitlines()]
    assert any("leading in term" in line for line in lines)
    troubled = [line for line in lines if any(sign in line for sign in _TROUBLE)]
    assert not troubled, "\n".join(troubled)

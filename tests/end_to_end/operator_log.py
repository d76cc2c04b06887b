"""What the operator's replicas wrote, read once their sandbox is down."""

_TROUBLE = (
    "Traceback",
    "cannot write",
    "is forbidden: User",
    # The event loop and the interpreter speak only of what was left undone.
    '"logger": "asyncio"',
    '"logger": "py.warnings"',
)


def assert_no_trouble(sandbox):
    paths = sandbox.logs.glob("pods/specrelease-system_*")
    lines = [line for path in paths for line in path.read_text().splitlines()]
    assert any("leading in term" in line for line in lines)
    troubled = [line for line in lines if any(sign in line for sign in _TROUBLE)]
    assert not troubled, "\n".join(troubled)

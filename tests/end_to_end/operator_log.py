"""What the operator's replicas wrote, read once their sandbox is down."""

# The event loop and the interpreter speak only of what was left undone, as by a hasty stop.
_TROUBLE = ("Traceback", "cannot write", '"logger": "asyncio"', '"logger": "py.warnings"')


def assert_no_trouble(sandbox, *more_signs):
    paths = sandbox.logs.glob("pods/specrelease-system_*")
    lines = [line for path in paths for line in path.read_text().splitlines()]
    assert any("leading in term" in line for line in lines)
    troubled = [line for line in lines if any(it in line for it in (*_TROUBLE, *more_signs))]
    assert not troubled, "\n".join(troubled)

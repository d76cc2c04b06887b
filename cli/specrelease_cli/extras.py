"""What a verb needs beyond a plain install, checked before it starts any work."""

from importlib.util import find_spec

from specrelease_cli.errors import fail

_PACKAGES = {
    "plots": ("matplotlib",),
    "runtime": ("llguidance", "matplotlib", "safetensors", "tokenizers", "torch"),
    "sandbox": ("pyroute2", "rattler"),
}


def require(extra: str, purpose: str) -> None:
    if missing := [name for name in _PACKAGES[extra] if find_spec(name) is None]:
        fail(f'{purpose} needs {", ".join(missing)}: in the repository, pip install ".[{extra}]"')

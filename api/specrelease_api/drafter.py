"""What the operator and a revision's pods agree on about remote drafters. None of it may change."""

from pydantic import Field

from specrelease_api.wire import Value

DRAFTER = "drafter"
"""The component label of a drafter's objects."""
DRAFTER_COMMAND = ("python", "-m", "specrelease_runtime.remote")
DRAFTER_PORT = 8003


class Address(Value):
    host: str
    port: int = Field(ge=1, le=65535)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Drafters(Value):
    key: str = Field("", repr=False)
    """What both ends derive their certificates from. The operator adds it as it sends."""
    addresses: tuple[Address, ...] = ()
    """Those that serve. A target uses the first that answers."""

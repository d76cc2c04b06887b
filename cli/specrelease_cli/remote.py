"""The flags of `specrelease serve` that concern a remote drafter."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from specrelease_cli.errors import fail

if TYPE_CHECKING:
    from specrelease_api.drafter import Drafters

_SHORTEST_KEY = 32


class CoordinationChoice(StrEnum):
    AUTO = "auto"
    ORDINARY = "ordinary"
    PARALLEL = "parallel"


DrafterOption = Annotated[
    list[str] | None,
    Option(metavar="HOST:PORT", help="Take drafts from the drafter there. Repeat it for spares."),
]
AsDrafterOption = Annotated[
    bool, Option("--as-drafter", help="Be the drafter at --drafter, for targets with these flags.")
]
KeyOption = Annotated[
    str | None,
    Option(
        envvar="SPECRELEASE_DRAFTER_KEY",
        help=f"Shared by drafter and targets: {_SHORTEST_KEY} or more random characters.",
    ),
]
CoordinationOption = Annotated[
    CoordinationChoice | None,
    Option(help="Whether a drafter works during verification. Unset, auto."),
]
DeadlineOption = Annotated[
    float | None, Option(help="The most seconds that a round waits for a drafter. Unset, 0.25.")
]


def drafters_of(places: list[str] | None, key: str | None) -> "Drafters | None":
    from specrelease_api.drafter import Address, Drafters

    if not places:
        return None
    if key is None or len(key) < _SHORTEST_KEY:
        fail(f"--drafter needs SPECRELEASE_DRAFTER_KEY: {_SHORTEST_KEY} or more random characters")
    addresses = []
    for place in places:
        host, _, port = place.rpartition(":")
        if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 1 << 16):
            fail(f"--drafter takes HOST:PORT, not {place!r}")
        addresses.append(Address(host=host.strip("[]"), port=int(port)))
    return Drafters(key=key, addresses=tuple(addresses))


def placement_of(
    is_remote: bool,
    as_drafter: bool,
    coordination: CoordinationChoice | None,
    deadline: float | None,
) -> dict[str, Any]:
    given = {"coordination": coordination, "deadlineSeconds": deadline}
    given = {name: value for name, value in given.items() if value is not None}
    if not is_remote and (given or as_drafter):
        fail("--as-drafter, --coordination and --drafter-deadline need --drafter")
    return {"placement": "remote", "remote": given} if is_remote else {}

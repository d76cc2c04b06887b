"""The flags of the verbs that hold one release, a namespace or the cluster."""

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from specrelease_cli.options import (
    AllOption,
    EverywhereOption,
    OptionalNameArgument,
    OutputOption,
    ReasonOption,
    TimeoutOption,
    parse_time,
)
from specrelease_cli.place import HERE, Place

if TYPE_CHECKING:
    from specrelease_cli.on_call.holds import Reach

_TIMEOUT: Any = "15m"  # A default is parsed like what is typed.
_TIME: dict[str, Any] = {"parser": parse_time, "metavar": "TIME"}


def stop(
    name: OptionalNameArgument = None,
    all_: AllOption = False,
    everywhere: EverywhereOption = False,
    to: Annotated[
        str, Option(help="draining, target-only, proposer-quiesced or unloaded.", metavar="STATE")
    ] = "target-only",
    reason: ReasonOption = None,
    timeout: TimeoutOption = _TIMEOUT,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Stop speculating until `start`, also in whatever is applied meanwhile.

    It stores a Hold, or with `-A` a ClusterHold, and returns once every pod has confirmed. It drops
    no stream, and restarts nothing unless the condition `Limited` says Restart. On vLLM,
    `--to unloaded` frees a model drafter for good, so its pods are replaced by `start` at the
    latest.

    With no operator running it fails after 20 seconds, but the Hold is stored, and an operator
    reads it before it directs any pod.
    """
    from specrelease_api.ladder import parse_rung
    from specrelease_cli.on_call import holds

    asked = {"type": "Stop", "maxState": parse_rung(to) or to, "reason": reason}
    holds.impose(place, _reach(name, all_, everywhere), asked, output, timeout)


def freeze(
    name: OptionalNameArgument = None,
    all_: AllOption = False,
    everywhere: EverywhereOption = False,
    starts: Annotated[
        datetime | None, Option("--from", help="When it begins. Unset, now.", **_TIME)
    ] = None,
    until: Annotated[
        datetime | None, Option(help="When it ends. Unset, at `thaw`.", **_TIME)
    ] = None,
    reason: ReasonOption = None,
    timeout: TimeoutOption = _TIMEOUT,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Let nothing start or advance. Nothing fails for waiting, and rollbacks still work.

    - A new bundle or template is sealed, and gets no pod unless the release has nothing else to
      serve with.
    - A canary stays in its stage, and harm still disables it.
    - These are refused: `promote`, an `undo` that goes forward, and a `retry` or `forget` that
      would restore a promoted bundle.
    - These work: applying an earlier promoted bundle, scaling, `restart`, and an edit that starts
      no revision.

    Times are in UTC unless they have an offset: `2027-12-20`, `13:29` (today) or
    `2028-01-03T08:00+01:00`.
    """
    from specrelease_cli.on_call import holds

    asked = {"type": "Freeze", "starts": starts, "ends": until, "reason": reason}
    holds.impose(place, _reach(name, all_, everywhere), asked, output, timeout)


def _lifting(verb: str, type_: str, summary: str, details: str) -> Callable[..., None]:
    def lift(
        name: OptionalNameArgument = None,
        all_: AllOption = False,
        everywhere: EverywhereOption = False,
        reason: ReasonOption = None,
        timeout: TimeoutOption = _TIMEOUT,
        place: Place = HERE,
        output: OutputOption = None,
    ) -> None:
        from specrelease_api.holds import HoldType
        from specrelease_cli.on_call import holds

        holds.lift(place, _reach(name, all_, everywhere), HoldType(type_), reason, output, timeout)

    lift.__name__, lift.__doc__ = verb, f"{summary}\n\n{details}"
    return lift


def _reach(name: str | None, all_: bool, everywhere: bool) -> "Reach":
    from specrelease_cli.on_call.holds import Reach

    if bool(name) == (all_ or everywhere):
        raise BadParameter("give a release's name, or --all for the namespace, or -A")
    return Reach(name, everywhere)


start = _lifting(
    "start",
    "Stop",
    "Lift a stop, which puts back what was there before it.",
    "Give the NAME, `--all` or `-A` that `stop` was given. A latch, `spec.maxState` and any other "
    "stop stay, and it names the stops that do.",
)
thaw = _lifting(
    "thaw",
    "Freeze",
    "End a freeze.",
    "Give the NAME, `--all` or `-A` that `freeze` was given. A window that has yet to open stays: "
    "delete its Hold to cancel it.",
)

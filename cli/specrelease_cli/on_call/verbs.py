"""The verbs' flags. Each imports its work only when it runs, so that help comes at once."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from specrelease_cli.options import (
    NameArgument,
    OutputOption,
    TimeoutOption,
    WaitOption,
)
from specrelease_cli.place import HERE, Place

_TIMEOUT: Any = "15m"  # A default is parsed like what is typed.
_RUNGS = ("draining", "target-only", "proposer-quiesced", "unloaded", "prior-release")
_BUNDLE = "A file, - for standard input, or NAME, NAME@stable, NAME@prior or NAME@REVISION."


def status(
    name: NameArgument,
    watch: Annotated[bool, Option("--watch", "-w", help="Follow it until Ctrl-C.")] = False,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Show the stages, each pod's rung, the gain, and what the release waits for."""
    from specrelease_cli.on_call import status

    status.show(place, name, output, watch=watch)


def why(name: NameArgument, place: Place = HERE, output: OutputOption = None) -> None:
    """Explain the last disable, and name the next step."""
    from specrelease_cli.on_call import why

    why.show(place, name, output)


def history(name: NameArgument, place: Place = HERE, output: OutputOption = None) -> None:
    """List the revisions, and all that has happened to them."""
    from specrelease_cli.on_call import history

    history.show(place, name, output)


def diff(
    old: Annotated[str, Argument(help=_BUNDLE)],
    new: Annotated[
        str | None, Argument(help="The same. Unset, show the latest change of the release OLD.")
    ] = None,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Compare two bundles. Exits with 1 if they differ, and with 2 on an error."""
    from specrelease_cli.on_call import diff

    diff.show(place, old, new, output)


def report(
    name: NameArgument,
    out: Annotated[
        Path | None, Option(help="Unset, standard output, or on a terminal a new file.")
    ] = None,
    place: Place = HERE,
) -> None:
    """Write the release and its timeline as one HTML page."""
    from specrelease_cli.on_call import report

    report.write(place, name, out)


def latches(name: NameArgument, place: Place = HERE, output: OutputOption = None) -> None:
    """List the bundles that are held down, also once the release is deleted."""
    from specrelease_cli.on_call import latches

    latches.show(place, name, output)


def forget(
    name: NameArgument,
    latch: Annotated[str, Argument(help="The start of its revision or its release ID.")],
    place: Place = HERE,
) -> None:
    """Lift the latch on a bundle that is not in spec, so that it may be tried again."""
    from specrelease_cli.on_call import latches

    latches.forget(place, name, latch)


def rollback(
    name: NameArgument,
    to: Annotated[
        str | None,
        Option(
            help=f"{', '.join(_RUNGS)}. Unset, as far down as it goes.",
            metavar="RUNG",
            autocompletion=lambda: list(_RUNGS),
        ),
    ] = None,
    wait: WaitOption = False,
    timeout: TimeoutOption = _TIMEOUT,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Walk the release down the ladder. No stream is dropped."""
    from specrelease_cli.on_call import steering

    steering.send(place, name, steering.rollback_to(to), output, wait=wait, seconds=timeout)


def _steering(verb: str, summary: str) -> Callable[..., None]:
    def steer(
        name: NameArgument,
        wait: WaitOption = False,
        timeout: TimeoutOption = _TIMEOUT,
        place: Place = HERE,
        output: OutputOption = None,
    ) -> None:
        from specrelease_cli.on_call import steering

        steering.send(place, name, steering.BY_VERB[verb], output, wait=wait, seconds=timeout)

    steer.__name__, steer.__doc__ = verb, summary
    return steer


promote = _steering("promote", "Skip the remaining stages, without their proof.")
retry = _steering("retry", "Lift a latch or a rejection, and start a new attempt.")
pause = _steering(
    "pause", "Hold the canary in its stage. It goes on speculating, and harm still disables it."
)
resume = _steering("resume", "Let a paused canary go on.")

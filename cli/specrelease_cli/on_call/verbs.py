"""The verbs' flags. Each imports its work only when it runs, so that help comes at once."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from specrelease_cli.options import (
    EverywhereOption,
    NameArgument,
    OutputOption,
    ReasonOption,
    TimeoutOption,
    WaitOption,
    parse_time,
)
from specrelease_cli.place import HERE, Place

_TIMEOUT: Any = "15m"  # A default is parsed like what is typed.
_DAY: Any = "24h"
_ANSWER_SECONDS = 60
_RUNGS = ("draining", "target-only", "proposer-quiesced", "unloaded", "prior-release")
_BUNDLE = "A file, - for standard input, or NAME, NAME@stable, NAME@prior or NAME@REVISION."
_At = Annotated[
    datetime | None,
    Option(help="Also say what served at this time, in UTC.", parser=parse_time, metavar="TIME"),
]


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


def history(
    name: NameArgument, at: _At = None, place: Place = HERE, output: OutputOption = None
) -> None:
    """List the revisions, all that has happened to them, who did it and why."""
    from specrelease_cli.on_call import history

    history.show(place, name, output, at)


def diff(
    old: Annotated[str, Argument(help=_BUNDLE)],
    new: Annotated[
        str | None, Argument(help="The same. Unset, show the latest change of the release OLD.")
    ] = None,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Compare bundles and templates. Exits with 1 if they differ, and with 2 on an error."""
    from specrelease_cli.on_call import diff

    diff.show(place, old, new, output)


def report(
    name: NameArgument,
    out: Annotated[
        Path | None, Option(help="Unset, standard output, or on a terminal a new file.")
    ] = None,
    at: _At = None,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Write the release and its timeline as one HTML page."""
    from specrelease_cli.on_call import report

    report.write(place, name, out, output, at)


def latches(name: NameArgument, place: Place = HERE, output: OutputOption = None) -> None:
    """List the bundles that are held down, also once the release is deleted."""
    from specrelease_cli.on_call import latches

    latches.show(place, name, output)


def forget(
    name: NameArgument,
    latch: Annotated[str, Argument(help="The start of its revision or its release ID.")],
    reason: ReasonOption = None,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Lift the latch on a bundle that is not in spec, so that it may be tried again."""
    from specrelease_cli.on_call import latches

    latches.forget(place, name, latch, reason, output)


def rollback(
    name: NameArgument,
    to: Annotated[
        str | None,
        Option(
            help=f"{', '.join(_RUNGS)}. Unset, as far down as it goes.",
            metavar="STATE",
            autocompletion=lambda: list(_RUNGS),
        ),
    ] = None,
    reason: ReasonOption = None,
    wait: WaitOption = False,
    timeout: TimeoutOption = _TIMEOUT,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Walk the release down the ladder. No stream is dropped."""
    from specrelease_cli.on_call import steering

    order = steering.rollback_to(to)
    steering.send(place, name, order, output, reason=reason, wait=wait, seconds=timeout)


def undo(
    name: NameArgument,
    to: Annotated[
        str | None,
        Option(help="The start of its name or release ID. Unset, one back.", metavar="REVISION"),
    ] = None,
    reason: ReasonOption = None,
    wait: WaitOption = False,
    timeout: TimeoutOption = _TIMEOUT,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Go back to a kept revision, latch those after it, and print the bundle to put in Git."""
    from specrelease_api.names import UNDO
    from specrelease_cli.on_call import steering

    order = steering.Undo(UNDO, to)
    steering.send(place, name, order, output, reason=reason, wait=wait, seconds=timeout)


def approve(
    name: NameArgument,
    release_id: Annotated[str, Argument(help="What you approve, as ID/ATTEMPT.")],
    reason: ReasonOption = None,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Let the stage or the promotion that waits for a person go ahead."""
    from specrelease_api.names import APPROVE
    from specrelease_cli.on_call import steering

    order = steering.Naming(APPROVE, release_id.strip())
    steering.send(place, name, order, output, reason=reason, wait=False, seconds=_ANSWER_SECONDS)


def wait(
    name: NameArgument,
    promoted: Annotated[
        bool, Option("--promoted", help="Also for a first bundle, which serves before that.")
    ] = False,
    timeout: TimeoutOption = _DAY,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Wait until what was applied serves. Fails at once if it cannot without a person."""
    from specrelease_cli.on_call import wait

    wait.wait(place, name, output, promoted=promoted, seconds=timeout)


def list_(
    everywhere: EverywhereOption = False, place: Place = HERE, output: OutputOption = None
) -> None:
    """List the releases, with what serves and what holds them."""
    from specrelease_cli.on_call import listing

    listing.show(place, output, everywhere=everywhere)


def logs(
    name: NameArgument,
    follow: Annotated[bool, Option("--follow", "-f", help="Also new pods, until Ctrl-C.")] = False,
    previous: Annotated[
        bool, Option("--previous", "-p", help="Of containers before their last restart.")
    ] = False,
    tail: Annotated[int, Option(help="The last lines of each container. -1 is all.")] = 100,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Print the logs of all of the release's pods."""
    from specrelease_cli.on_call import logs

    logs.show(place, name, output, tail=tail, follow=follow, previous=previous)


def _steering(verb: str, summary: str) -> Callable[..., None]:
    def steer(
        name: NameArgument,
        reason: ReasonOption = None,
        wait: WaitOption = False,
        timeout: TimeoutOption = _TIMEOUT,
        place: Place = HERE,
        output: OutputOption = None,
    ) -> None:
        from specrelease_cli.on_call import steering

        order = steering.BY_VERB[verb]
        steering.send(place, name, order, output, reason=reason, wait=wait, seconds=timeout)

    steer.__name__, steer.__doc__ = verb, summary
    return steer


promote = _steering("promote", "Skip the remaining stages, without their proof.")
retry = _steering("retry", "Lift a latch or a rejection, and start a new attempt.")
pause = _steering(
    "pause", "Hold the canary in its stage. It goes on speculating, and harm still disables it."
)
resume = _steering("resume", "Let a paused canary go on.")
restart = _steering("restart", "Replace its pods, as a rollout would. It starts no canary.")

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
_BUNDLE = "A file, - for standard input, NAME, NAME@ROLE or NAME@REVISION."
_At = Annotated[
    datetime | None,
    Option(
        help="Also say what served then: 13:29 (UTC), or 2027-03-01T13:29+01:00.",
        parser=parse_time,
        metavar="TIME",
    ),
]


def status(
    name: NameArgument,
    watch: Annotated[
        bool, Option("--watch", "-w", help="Follow it until Ctrl-C. A pipe gets each change.")
    ] = False,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Show the stages, each pod's state, the gain, and what the release waits for.

    It gives the phase, the revisions that serve with their ready pods, and each stage's exposure
    and gain with its interval. A pod's state is the highest that it may be in, so one that is cut
    off shows the state that it was last given. `Out of date` means that no operator is running, or
    that a command has not been taken.
    """
    from specrelease_cli.on_call import status

    status.show(place, name, output, watch=watch)


def why(name: NameArgument, place: Place = HERE, output: OutputOption = None) -> None:
    """Explain the last disable, and name the next step.

    That is the disable that holds the release down, or else the latest, with its cause, stage
    report and decision record. For a rejected bundle it names the fields at fault. It also works
    once the release is deleted, for as long as its records are kept.
    """
    from specrelease_cli.on_call import why

    why.show(place, name, output)


def history(
    name: NameArgument, at: _At = None, place: Place = HERE, output: OutputOption = None
) -> None:
    """List the revisions, all that has happened to them, who did it and why.

    It also works once the release is deleted, for as long as its records are kept.
    """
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
    """Show the fields in which two bundles, and their templates, differ.

    A file holds a release or a bundle. `NAME` is the bundle in that release's `spec`.
    `NAME@stable`, `NAME@candidate` and `NAME@prior` go by role, and `NAME@3f2a` by the start of a
    revision or a release ID. Two sealed bundles are compared with their pins, so a moved tag or a
    new image shows.

    It exits with 1 if they differ, and with 2 on an error.
    """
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
    """Write the release's status and history as one HTML page, with no script."""
    from specrelease_cli.on_call import report

    report.write(place, name, out, output, at)


def latches(name: NameArgument, place: Place = HERE, output: OutputOption = None) -> None:
    """List the bundles that are held down and why, also once the release is deleted."""
    from specrelease_cli.on_call import latches

    latches.show(place, name, output)


def forget(
    name: NameArgument,
    latch: Annotated[str, Argument(help="The start of its revision or its release ID.")],
    reason: ReasonOption = None,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Lift the latch on a bundle that is not in spec, so that it may be tried again.

    Once the release is deleted, it lifts any of its latches.
    """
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
    """Take the release down the ladder of states, and latch it there. No stream is dropped.

    It never succeeds before the pods have confirmed that they stopped. `--wait` returns once the
    last state is reached and the DisableEvents are written. The release is then Stalled until
    `spec` names what serves.
    """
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
    """Go back to a kept revision, latch those after it, and print the bundle to put in Git.

    Any revision that is kept and was promoted will do. It prints that one's `bundle` and
    `template`, and the release is Stalled until `spec` has them. It never succeeds before the pods
    have confirmed that they stopped. `--wait` returns once that revision has the traffic.
    """
    from specrelease_api.names import UNDO
    from specrelease_cli.on_call import steering

    order = steering.Undo(UNDO, to)
    steering.send(place, name, order, output, reason=reason, wait=wait, seconds=timeout)


def approve(
    name: NameArgument,
    release_id: Annotated[
        str, Argument(help="What you approve, as `status` prints it.", metavar="RELEASE_ID/ATTEMPT")
    ],
    reason: ReasonOption = None,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Let the stage or the promotion that waits for a person go ahead.

    Name the release ID by 12 digits or more, and the attempt, since a template edit keeps the ID:
    `sha256:3f2a9c1d7b64/4`. An approval counts for one step, and needs the verb `approve` on
    releases. It is refused before the step waits, from the user named in
    `specrelease.io/applied-by`, and wherever the chart has `admissionPolicy.enabled=false`.
    """
    from specrelease_api.names import APPROVE
    from specrelease_cli.on_call import steering

    order = steering.Naming(APPROVE, release_id.strip())
    steering.send(place, name, order, output, reason=reason, wait=False, seconds=_ANSWER_SECONDS)


def wait(
    name: NameArgument,
    promoted: Annotated[
        bool, Option("--promoted", help="Also wait for a first bundle's stages.")
    ] = False,
    timeout: TimeoutOption = _DAY,
    place: Place = HERE,
    output: OutputOption = None,
) -> None:
    """Wait until what was applied serves. Fails at once if it cannot without a person.

    It prints each change, and exits with 0 once the applied revision serves alone, on ready pods.
    It exits with 1, and the reason, as soon as the release is Stalled, another revision is applied,
    or `replicas` is 0. It waits through a freeze or an approval. A pod that crashes stalls the
    release after `rollout.progressDeadlineSeconds`.

    A release's first bundle serves as soon as it is certified, and its stages then run on that
    traffic. `--promoted` waits for those too.

    With `-o json`, `result` is `Serving`, `Superseded`, `NoReplicas`, `TimedOut` or the stall's
    reason.
    """
    from specrelease_cli.on_call import wait

    wait.wait(place, name, output, promoted=promoted, seconds=timeout)


def list_(
    everywhere: EverywhereOption = False, place: Place = HERE, output: OutputOption = None
) -> None:
    """List the releases, with what serves, what it saved and what holds them."""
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


def _steering(verb: str, summary: str, details: str) -> Callable[..., None]:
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

    steer.__name__, steer.__doc__ = verb, f"{summary}\n\n{details}"
    return steer


promote = _steering(
    "promote",
    "Skip the remaining stages, without their proof.",
    "It skips no approval. `--wait` returns once the revision serves alone, and speculates.",
)
retry = _steering(
    "retry",
    "Lift a latch or a rejection, and start a new attempt.",
    "`--wait` returns once the first stage has begun, or a restored bundle speculates.",
)
pause = _steering(
    "pause",
    "Hold the canary in its stage. It goes on speculating, and harm still disables it.",
    "It sets `spec.canary.paused`, so if Git declares that field, pause it there. "
    "It returns once the operator has seen it.",
)
resume = _steering(
    "resume",
    "Let a paused canary go on.",
    "It sets `spec.canary.paused` to false, and returns once the operator has seen it.",
)
restart = _steering(
    "restart",
    "Replace its pods, at the pace of `spec.rollout`. It starts no canary.",
    "`--wait` returns once the new pods are ready.",
)

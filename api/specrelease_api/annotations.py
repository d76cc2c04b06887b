"""What each annotation that a user may set takes and does. The reference is written from it."""

from typing import NamedTuple

from specrelease_api import names


class Usage(NamedTuple):
    value: str
    effect: str


USAGE = {
    names.ROLLBACK: Usage(
        "A state below ENABLED, in any case and with `-` or `_`; or `true`, for PRIOR_RELEASE",
        "Takes what is running down to that state, and latches it there. With no prior release, "
        "it stops at UNLOADED.",
    ),
    names.UNDO: Usage(
        "The start of a revision or a release ID; or `true`, for one back",
        "Goes back to that promoted revision, and latches every revision that it skips.",
    ),
    names.RETRY: Usage(
        "`status.attempt`",
        "Lifts the latch or rejection of the revision in `spec`, and starts a new attempt. A "
        "promoted bundle that was rolled back by hand is restored at once.",
    ),
    names.PROMOTE: Usage(
        "`status.attempt`",
        "Skips the remaining stages of a sealed revision, but not certification, an approval or "
        "a latch.",
    ),
    names.FORGET: Usage(
        "The start of a revision or a release ID",
        "Lifts the latch on a bundle that is not in `spec`.",
    ),
    names.APPROVE: Usage(
        "The release ID and the attempt, as `ID/4`",
        "Approves the step that waits. Whoever applied the release cannot.",
    ),
    names.RESTART: Usage("`true`", "Replaces the pods."),
    names.SIGNED: Usage(
        "The command and your user name, as `rollback=true NAME` or `paused=true NAME`",
        "Says who gave the command, or set `canary.paused`, in the same write.",
    ),
    names.REASON: Usage("Any words", "Says why, in the same write."),
    names.APPLIED_BY: Usage(
        "Your user name",
        "Says who edited `spec`. Anyone else who then edits it must put in their own name or "
        "remove this. Commands and scaling need neither.",
    ),
    names.CHANGE_CAUSE: Usage("Any words", "Says why `spec` was edited, if it changed too."),
}

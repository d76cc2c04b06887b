"""The flags that the verbs on a cluster share, spelled as kubectl spells them."""

import inspect
import re
from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum
from functools import update_wrapper
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option

from specrelease_cli.place import Place

PLACE_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")
_LONGEST_REASON = 500  # As a Hold takes. Help must come without importing the models.
_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_PART = r"(\d{1,9}(?:\.\d+)?)(ms|h|m|s)"


class Format(StrEnum):
    JSON = "json"
    YAML = "yaml"


def without_kind(text: str) -> str:
    """As in `specrel/chat`, or what `kubectl get -o name` prints."""
    return re.sub(r"^(specrel(ease)?|speculativereleases?(\.specrelease\.io)?)/", "", text)


def parse_name(text: str) -> str:
    name = without_kind(text)
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise BadParameter(f"{text!r} is not the name of a release; a file must be applied first")
    return name


def _parse_namespace(text: str | None) -> str | None:
    if text and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", text):
        raise BadParameter(f"{text!r} is not the name of a namespace")
    return text


def parse_duration(text: str) -> float:
    if not re.fullmatch(f"({_DURATION_PART})+", text):
        raise BadParameter("give a duration such as 30s, 5m or 1h30m")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION_PART, text))


def parse_time(text: str) -> datetime:
    """In UTC, as times are printed, unless it has an offset. A time of day is today's."""
    now, text = datetime.now(UTC), text.removesuffix(" UTC")
    is_time_of_day = re.match(r"\d\d:", text)
    try:
        time = datetime.fromisoformat(f"{now:%Y-%m-%d} {text}" if is_time_of_day else text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise BadParameter("give a time such as 13:29 or 2026-03-01T13:29+01:00") from None


def _parse_reason(text: str | None) -> str | None:
    if text and len(text) > _LONGEST_REASON:
        raise BadParameter(f"give at most {_LONGEST_REASON} characters")
    return text or None


def _release_names(ctx: Context, incomplete: str) -> list[str]:
    from specrelease_cli.connection import release_names

    place = Place(*(ctx.params.get(field) for field in Place._fields))
    return [name for name in release_names(place) if name.startswith(incomplete)]


NameArgument = Annotated[
    str,
    Argument(
        help="A SpeculativeRelease.",
        parser=parse_name,
        metavar="NAME",
        autocompletion=_release_names,
    ),
]
OptionalNameArgument = Annotated[
    str | None,
    Argument(
        help="One release.", parser=parse_name, metavar="[NAME]", autocompletion=_release_names
    ),
]
AllOption = Annotated[bool, Option("--all", help="Every release in the namespace.")]
EverywhereOption = Annotated[
    bool, Option("--all-namespaces", "-A", help="Every release in the cluster.")
]
ReasonOption = Annotated[
    str | None,
    Option(help=f"Why, for the log. Up to {_LONGEST_REASON} characters.", callback=_parse_reason),
]
NamespaceOption = Annotated[
    str | None,
    Option("--namespace", "-n", help="The release's namespace.", callback=_parse_namespace),
]
ContextOption = Annotated[str | None, Option(help="The kubeconfig's context.")]
KubeconfigOption = Annotated[str | None, Option(help="The kubeconfig. Unset, $KUBECONFIG.")]
OutputOption = Annotated[Format | None, Option("--output", "-o", help="Print it for a program.")]
WaitOption = Annotated[
    bool, Option("--wait", help="Return only once it is done, as described above.")
]
TimeoutOption = Annotated[
    float,
    Option(
        help="The longest to wait. What was asked for goes on.",
        parser=parse_duration,
        metavar="DURATION",
    ),
]


def with_place_flags(verb: Callable[..., None]) -> Callable[..., None]:
    """Gives a verb that takes a `place` kubectl's three flags for it, as Typer has no groups."""
    signature = inspect.signature(verb)
    if "place" not in signature.parameters:
        return verb

    def run(**given: Any) -> None:
        verb(place=Place(*map(given.pop, Place._fields)), **given)

    flags = dict(
        zip(Place._fields, (NamespaceOption, ContextOption, KubeconfigOption), strict=True)
    )
    place = signature.parameters["place"]
    spelt = [place.replace(name=name, annotation=it, default=None) for name, it in flags.items()]
    parameters = [
        p for it in signature.parameters.values() for p in (spelt if it is place else [it])
    ]
    vars(update_wrapper(run, verb))["__signature__"] = signature.replace(parameters=parameters)
    return run

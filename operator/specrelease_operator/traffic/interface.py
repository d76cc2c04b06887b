"""All that the operator asks of a traffic provider."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from specrelease_api.release import Service
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind, Namespace
from specrelease_operator.traffic.loans import Notes


@dataclass(frozen=True)
class Course:
    """Where a release's requests should go, and what is known of the ways there."""

    namespace: Namespace
    release: Json
    settings: Service
    service: Json
    """The manifest of the Service that clients use."""
    candidate: Json | None
    """That of a second one, for a provider that splits requests."""
    percent: float
    """The second one's share."""
    can_take_over: bool
    """Whether our pods are ready for the traffic of someone else's."""
    is_moving: bool
    """Whether requests go elsewhere as yet."""
    adopted: Json | None
    http_route: Json | None
    ensure: Callable[[Json], Awaitable[str | None]]
    """Writes an object of our own, or returns why that was refused."""
    is_blocked: bool = False
    """Whether an earlier provider could not be led."""


class Led(NamedTuple):
    refusals: tuple[str, ...] = ()
    holds_pods: bool = False
    """Whether requests may still reach pods that the course has left, which must then stay."""


class Provider(Protocol):
    KIND: Kind
    """Of the user's object that it changes."""
    NOTES: Notes

    async def hand_back(self, namespace: Namespace, item: Json, release: str) -> None:
        """Puts back what was written, by that release's note alone, and takes the note off."""

    async def lead(self, course: Course) -> Led:
        """Raises what is worth trying again."""

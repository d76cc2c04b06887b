"""What the chart tells the operator."""

import json
import os
from dataclasses import dataclass, field
from typing import Self

from specrelease_operator.prometheus import Endpoint


@dataclass(frozen=True)
class ChartValues:
    name: str
    namespace: str
    runtime_image: str
    """For bundles that name none."""
    watched: tuple[str, ...] = ()
    """Namespaces. None of them means all."""
    prometheus: Endpoint = field(default_factory=Endpoint)
    event_days: int = 90
    most_events: int = 1000
    """DisableEvents, and as many LogEntries, for each release."""
    latch_days: int = 365
    """For the latches of a release that no longer exists."""
    key_secret: str = ""
    """Names a Secret with the control key. Unset, the operator makes one."""
    webhook_file: str = ""
    """Holds the URL that the log is posted to."""
    webhook_events: tuple[str, ...] = ("Disabled",)
    vouches: bool = False
    """Whether the admission policy checks names and approvals."""
    assigns_users: bool = False
    """Whether the cluster chooses each pod's user, as OpenShift does. The cluster tells this."""
    agent_image: str = ""
    """For stock bundles that name none. Unset, the runtime's, which holds the agent too."""

    @classmethod
    def from_environment(cls) -> Self:
        def given(name: str) -> str:
            return os.environ[f"SPECRELEASE_{name}"]

        return cls(
            name=given("NAME"),
            namespace=given("NAMESPACE"),
            runtime_image=given("RUNTIME_IMAGE"),
            agent_image=os.environ.get("SPECRELEASE_AGENT_IMAGE", ""),
            watched=tuple(json.loads(given("WATCHED_NAMESPACES"))),
            prometheus=Endpoint.from_environment(),
            event_days=int(given("EVENT_DAYS")),
            most_events=int(given("MOST_EVENTS")),
            latch_days=int(given("LATCH_DAYS")),
            key_secret=given("KEY_SECRET"),
            webhook_file=os.environ.get("SPECRELEASE_WEBHOOK_FILE", ""),
            webhook_events=tuple(json.loads(given("WEBHOOK_EVENTS"))),
            vouches=given("ADMISSION_POLICY") == "true",
        )

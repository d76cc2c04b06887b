"""What the agent in a stock engine's pod adds to a report."""

from pydantic import NonNegativeFloat, NonNegativeInt

from specrelease_api.wire import Value


class Probe(Value):
    """The engine's greedy answers to a fixed set of prompts."""

    answers: tuple[str | None, ...]
    """A digest of each, or None where the request failed three times."""
    tokens_per_second: NonNegativeFloat
    proposed: NonNegativeInt
    accepted: NonNegativeInt


class AgentReport(Value):
    withheld: bool = False
    """Whether the engine has loaded, and the pod is unready only to keep requests from it."""
    probe: Probe | None = None
    """Present from the end of a certification for as long as the directive asks for it."""


class AdapterDrafts(Value):
    """One boot's drafts for the clients of one adapter."""

    name: str
    drafted: NonNegativeInt
    accepted: NonNegativeInt

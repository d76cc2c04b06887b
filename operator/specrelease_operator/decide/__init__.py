"""The decision: a pure function from a snapshot and a clock to a plan.

It has three steps, each of which returns a frozen value and cannot import a later one. `judge`
gives the State, and runs whatever can latch a release before whatever can expose it further.
`desire` gives replicas, traffic and directives. `summarise` gives status and Events.
"""

from dataclasses import dataclass
from datetime import datetime

from specrelease_operator.decide.desire import Desired, desire
from specrelease_operator.decide.judge import judge
from specrelease_operator.decide.state import State
from specrelease_operator.decide.summarise import Summary, summarise
from specrelease_operator.world import World


@dataclass(frozen=True)
class Plan:
    state: State
    desired: Desired
    summary: Summary


def decide(world: World, now: datetime) -> Plan:
    state = judge(world, now)
    desired = desire(state)
    return Plan(state, desired, summarise(state, desired))

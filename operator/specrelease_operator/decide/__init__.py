"""The decision: a pure function from a snapshot and a clock to a plan."""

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

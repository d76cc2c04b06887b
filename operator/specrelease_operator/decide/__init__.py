"""The decision: a pure function from a snapshot and a clock to a plan."""

from datetime import datetime

from specrelease_operator.decide.certification import certify
from specrelease_operator.decide.commands import obey_annotations
from specrelease_operator.decide.control_key import guard_the_key
from specrelease_operator.decide.directives import direct_pods
from specrelease_operator.decide.drafters import tend_drafters
from specrelease_operator.decide.holdback import watch_promoted
from specrelease_operator.decide.ladder import descend
from specrelease_operator.decide.memory import recall, take_stored_latches, write_records
from specrelease_operator.decide.placement import place_pods
from specrelease_operator.decide.plan import Plan
from specrelease_operator.decide.revisions import follow_spec, forget_old_revisions, go_back
from specrelease_operator.decide.sealing import seal
from specrelease_operator.decide.stages import run_stage
from specrelease_operator.decide.summary import summarise
from specrelease_operator.decide.triggers import take_local_disables
from specrelease_operator.world import World


def decide(world: World, now: datetime) -> Plan:
    plan = Plan.begin(world, recall(world), now)
    take_stored_latches(plan)
    follow_spec(plan)
    seal(plan)

    # Whatever can latch a release comes before whatever can expose it further.
    obey_annotations(plan)
    take_local_disables(plan)
    watch_promoted(plan)
    certify(plan)
    run_stage(plan)
    go_back(plan)

    descend(plan)
    guard_the_key(plan)
    place_pods(plan)
    direct_pods(plan)
    tend_drafters(plan)
    forget_old_revisions(plan)
    write_records(plan)
    summarise(plan)
    return plan

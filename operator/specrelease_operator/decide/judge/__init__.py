"""From the snapshot to the release's new state: its latches, stages, verdicts and events."""

from datetime import datetime

from specrelease_operator.decide.judge.certification import certify
from specrelease_operator.decide.judge.commands import obey_annotations
from specrelease_operator.decide.judge.descents import descend
from specrelease_operator.decide.judge.disables import spread_local_disables
from specrelease_operator.decide.judge.holdback import watch_promoted
from specrelease_operator.decide.judge.memory import recall
from specrelease_operator.decide.judge.reloading import reload_proposers
from specrelease_operator.decide.judge.revisions import follow_spec, forget_old_revisions, go_back
from specrelease_operator.decide.judge.sealing import seal
from specrelease_operator.decide.judge.stages import note_lack_of_room, run_stage
from specrelease_operator.decide.state import State
from specrelease_operator.world import World


def judge(world: World, now: datetime) -> State:
    state = seal(follow_spec(recall(world, now)))

    # Whatever can latch a release comes before whatever can expose it further.
    for step in (obey_annotations, spread_local_disables, watch_promoted, certify):
        state = step(state)
    state = note_lack_of_room(go_back(run_stage(state)))

    return forget_old_revisions(reload_proposers(descend(state)))

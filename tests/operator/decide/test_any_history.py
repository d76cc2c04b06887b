"""Whatever happens to a release, the decision keeps the promises that `Witness` lists."""

from collections import Counter

import pytest

from specrelease_api.control import Mode
from specrelease_api.ladder import LADDER, Rung, Scope
from specrelease_api.names import RETRY
from specrelease_api.reasons import Reason
from tests.operator.history import WHOLE, History, run
from tests.operator.unruly import Write


def test_no_history_breaks_a_promise():
    seen = Counter()
    for seed in range(60):
        run(seed, seen)
    phases = ["Canary", "Promoted", "Disabled", "RolledBack"]
    rare = [
        "evictions",
        "reverts with a rollback",
        "promoted on a comparison",
        "stops with nothing readable",
    ]
    assert all(
        seen[it] for it in (*phases, *rare, Mode.BLOCKS, Mode.ON, Scope.POD, Scope.RELEASE)
    ), seen


def after(history, *steps):
    for method, arguments, passes in steps:
        method(history, *arguments)
        history.play(passes)
    return history


def test_a_report_that_crossed_a_raising_directive_confirms_no_rollback():
    history = after(
        History(Counter()),
        (History.roll_back, [Rung.TARGET_ONLY], [WHOLE] * 3),
        (History.delay, [0, False, False], []),
        (History.command, [RETRY], [WHOLE] * 2),
        (History.roll_back, [Rung.TARGET_ONLY], [WHOLE]),
        (History.delay, [0, True, False], [WHOLE]),
    )
    assert history.cluster.status.state is Rung.ENABLED
    history.end()


def test_a_step_is_written_once_though_the_goal_changed_before_status_was_stored():
    history = after(
        History(Counter()),
        (History.roll_back, [Rung.TARGET_ONLY], [WHOLE, Write.STATUS]),
        (History.roll_back, [Rung.UNLOADED], []),
    )
    history.end()
    steps = [it.state_after for it in history.cluster.stored_events.values()]
    assert steps == list(LADDER[1:5])


def test_a_disable_is_on_record_though_its_latch_was_lifted_before_any_step():
    history = after(
        History(Counter(), replicas=2),
        (History.delay, [1, False, False], []),
        (History.trip, [0, Reason.AUDIT_MISMATCH], [WHOLE] * 3),
        (History.command, [RETRY], [WHOLE]),
    )
    history.end()
    assert [it.reason_code for it in history.cluster.stored_events.values()] == ["AuditMismatch"]


def test_an_event_that_is_refused_outlasts_the_operator():
    history = after(
        History(Counter()),
        (History.refuse_events, [True], []),
        (History.trip, [0, Reason.PROPOSER_FAILED], [WHOLE] * 3),
        (History.kill_operator, [], []),
    )
    history.end()
    assert [it.reason_code for it in history.cluster.stored_events.values()] == ["ProposerFailed"]


@pytest.mark.parametrize("seed", [425, 1919, 3783, 4922, 5769, 6912, 7871])
def test_a_rare_history_that_once_broke_a_promise_keeps_them_all(seed):
    run(seed, Counter())

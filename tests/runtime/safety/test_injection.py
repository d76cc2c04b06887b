"""A drill waits minutes for a false reading that was never written. This says so at once."""

import pytest

from specrelease_api.ladder import Rung
from specrelease_api.triggers import Triggers
from specrelease_pod.governor.triggers import TRIGGERS
from specrelease_pod.governor.triggers.watch import Reading, Watch
from specrelease_runtime.link import Inject
from specrelease_runtime.server.drills import _why_unarmed
from tests.cli.test_drill import QUICK
from tests.runtime.safety.test_supervisor import Supervised

each_gauge = pytest.mark.parametrize("watch", [it for it in TRIGGERS if it.read is not Watch.read])


@pytest.fixture
def fires(target_model, target_folder):
    def fires(watch, triggers):
        pod = Supervised(target_model, target_folder)
        pod.direct(Rung.ENABLED, triggers=triggers)
        pod.supervisor.handle(Inject(watch.reason))
        seconds = triggers.performance.dwell_seconds + 1
        reading = Reading(pod.supervisor.engine.signals(), seconds, 0, on_trial=False)
        return watch(triggers).read(reading) is not None

    return fires


@each_gauge
def test_a_drill_s_false_reading_fires_its_trigger(fires, watch):
    assert fires(watch, Triggers.model_validate(QUICK)), (
        "add a false reading to DrilledEngine.signals, and switch it on in test_drill.py's QUICK"
    )


@each_gauge
def test_by_default_a_drill_skips_just_the_triggers_that_are_off(fires, watch):
    is_skipped = _why_unarmed(watch.reason, Triggers()) is not None
    assert fires(watch, Triggers()) != is_skipped, "say in _why_unarmed when it is off"

"""The steps of adding a trigger. Each failure names the one that was missed."""

import re
import textwrap
from types import SimpleNamespace

from specrelease_api.ladder import Cause
from specrelease_api.reasons import OperatorReason, Reason
from specrelease_api.runbook import RUNBOOK
from specrelease_api.triggers import Triggers
from specrelease_pod.depth.load import LoadFit
from specrelease_pod.depth.signals import Signals
from specrelease_pod.fault import FaultKind
from specrelease_pod.governor.triggers import TRIGGERS
from specrelease_pod.governor.triggers.watch import Reading, Watch
from tests.manual import ROOT


def test_something_raises_every_reason_code():
    raised = {*FaultKind, *(watch.reason for watch in TRIGGERS), Reason.DRAFTER_OVERLOADED}
    assert not set(Reason) - raised, "list its Watch in TRIGGERS, or give it a FaultKind"
    assert not raised - set(Reason), "a FaultKind's value must be the code of a member of Reason"


def test_every_reason_code_has_a_runbook_entry():
    assert set(RUNBOOK) == {*Reason, *OperatorReason}, "give it a Guidance in RUNBOOK"


def test_the_runbook_says_what_a_trigger_s_numbers_are():
    bare = [it.reason for it in TRIGGERS if it.reason in RUNBOOK and not RUNBOOK[it.reason].figures]
    assert not bare, "give its Guidance `figures`: what observedValue and threshold hold"


def test_the_example_in_the_guide_fires_after_its_dwell():
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    (example,) = re.findall(r"```python\n( *class QueueTooLong.*?)```", guide, re.S)
    names = {"Watch": Watch, "Reading": Reading, "Cause": Cause}
    names["Reason"] = SimpleNamespace(QUEUE_TOO_LONG=Reason.STABILITY_MARGIN_LOW)
    exec(textwrap.dedent(example), names)
    watch = names["QueueTooLong"](Triggers())
    reading = Reading(Signals(load=LoadFit(waiting=100)), 40, 0, on_trial=False)
    assert watch.read(reading) is None
    assert watch.read(reading).observed_value == 100

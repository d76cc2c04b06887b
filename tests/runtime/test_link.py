import pytest

from specrelease_pod.fault import Fault, FaultKind
from specrelease_runtime.engine.request import Finish, Logprobs, Output
from specrelease_runtime.engine.round import Round, Stages
from specrelease_runtime.link import Fatal, pickle_event, unpickle_event

OUTPUTS = Output(1, (5, 6), 1, 2, (Logprobs(-0.1, ((5, -0.1),)),), Finish.STOP), Output(2, (7,))
FAULT = Fault(FaultKind.PROPOSER_FAILED, "it raised")
ROUND = Round(OUTPUTS, 2, 6, fault=FAULT, stages=Stages(1, 2, 3, 4, 5), unsupported=True)


@pytest.mark.parametrize("event", [ROUND, Round(), Fatal("it stopped")])
def test_an_event_arrives_as_it_was_sent(event):
    arrived = unpickle_event(pickle_event(event))
    assert (arrived, repr(arrived)) == (event, repr(event))

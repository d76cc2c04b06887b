"""How a revision's speculation is switched: live in each pod, or by replacing pods."""

from specrelease_api.bundle import Bundle
from specrelease_api.receipts import ControlName, decided_control
from specrelease_operator.decide.control.interface import Control
from specrelease_operator.decide.control.live import Live
from specrelease_operator.decide.control.restart import Restart
from specrelease_operator.decide.control.shimmed import Shimmed
from specrelease_operator.decide.state import State


def control_of(state: State, bundle: Bundle) -> Control:
    if decided_control(bundle, state.receipts) is ControlName.RESTART:
        return Restart()
    return Shimmed() if bundle.has_shim else Live()

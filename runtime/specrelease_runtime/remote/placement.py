"""What a supervisor needs of a remote drafter: a proposer to load, a trigger and a tally.

A pod that goes below TARGET_ONLY closes only its own link. The revision's drafters answer down to
TARGET_ONLY, close every link and drop every request at PROPOSER_QUIESCED, and free the model at
UNLOADED.
"""

import time
from copy import deepcopy

from specrelease_api.bundle import Bundle, Remote
from specrelease_api.control import Directive
from specrelease_api.ladder import Cause, Rung
from specrelease_api.reasons import Reason
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.remote.client import Client
from specrelease_runtime.remote.proposer import RemoteProposer
from specrelease_runtime.remote.tally import LinkTally

_PATIENCE_SECONDS, _RETRY_SECONDS = 10.0, 0.5


class RemotePlacement:
    def __init__(self, bundle: Bundle, target: LoadedTarget) -> None:
        remote, settings = bundle.proposer.remote or Remote(), target.settings
        self.client = Client(settings.release_id, target.limits.vocabulary, remote.deadline_seconds)
        self._coordination = remote.coordination
        self._coupled = settings.algorithm is Algorithm.COUPLED
        self._is_linked = False

    @property
    def tally(self) -> LinkTally:
        return deepcopy(self.client.tally)

    @property
    def uneasy(self) -> set[Reason]:
        """A quiesced pod cannot tell, so its back-off alone ends its suspension."""
        is_ailing = self._is_linked and not self.client.is_clear
        return {Reason.DRAFTER_OVERLOADED} if is_ailing else set()

    def follow(self, directive: Directive) -> None:
        if directive.drafters:
            self.client.follow(directive.drafters)

    def load(self) -> RemoteProposer:
        """On the ladder's own thread, so it may wait."""
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                self.client.reach()
                return RemoteProposer(self.client, self._coordination, coupled=self._coupled)
            except ConnectionError as error:
                if time.monotonic() > give_up_at:
                    raise ConnectionError(f"no drafter answers: {error}") from None
            time.sleep(_RETRY_SECONDS)

    def look(self, ladder: Ladder, *, enabled: bool) -> Cause | None:
        """The link is up from TARGET_ONLY. Below, the drafter holds nothing of this pod's."""
        self._is_linked = not ladder.rung.is_below(Rung.TARGET_ONLY)
        if self._is_linked:
            self.client.tend()
        elif not ladder.is_loading:
            self.client.hang_up()
        if enabled:
            return self.client.overload()
        self.client.forgive()
        return None

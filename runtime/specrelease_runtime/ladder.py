"""The ladder inside a pod: what makes each rung true, in both directions."""

import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from specrelease_api.ladder import LADDER, Rung
from specrelease_runtime.engine.proposer import Proposer
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.kernels.memory import release_memory, resident_bytes

_RETRY_SECONDS = 30.0


class Ladder:
    """It moves only between rounds, so no speculative round is ever under way when it does."""

    def __init__(self, engine: Engine, load: Callable[[], Proposer | None]) -> None:
        self.rung = Rung.UNLOADED
        self.engines = [engine]
        self.obstacle: str | None = None
        self.load_error: str | None = None
        self.freed_bytes = 0
        """What the last unloading gave back to the system."""
        self._device = engine.target.model.kernels.device
        self.load = load
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="load-proposer")
        self._loading: Future[None] | None = None
        self._proposer: Proposer | None = None
        self._unloaded: weakref.ref[Proposer] | None = None
        self.retry_at = 0.0

    @property
    def is_loading(self) -> bool:
        return self._loading is not None

    def step_toward(self, goal: Rung) -> bool:
        """Take one rung if that can be done without waiting, and say whether it was."""
        if self._loading and self._loading.done():
            error, self._loading = self._loading.exception(), None
            self.load_error = f"the proposer did not load: {error}" if error else None
            self.obstacle = self.load_error
            if error:
                del error  # Its traceback holds whatever had been loaded.
                self.retry_at = time.monotonic() + _RETRY_SECONDS
                return self._down()
        if goal is self.rung is Rung.UNLOADED:
            self.obstacle, self.load_error, self.retry_at = None, None, 0.0
        if self._loading or goal is self.rung:
            return False
        return self._down() if goal.is_below(self.rung) else self._up()

    def join(self, engine: Engine) -> None:
        """Make another engine follow this ladder."""
        self.engines.append(engine)
        if not self.rung.is_below(Rung.TARGET_ONLY):
            engine.use_proposer(self._proposer)

    def leave(self, engine: Engine) -> None:
        engine.use_proposer(None)
        self.engines.remove(engine)

    def _down(self) -> bool:
        rung = LADDER[LADDER.index(self.rung) + 1]
        for engine in self.engines:
            if rung is Rung.TARGET_ONLY:
                engine.drop_branches()
            elif rung is Rung.PROPOSER_QUIESCED:
                engine.use_proposer(None)
        if rung is Rung.UNLOADED and not self._unload():
            return False
        self.rung = rung
        return True

    def _up(self) -> bool:
        rung = LADDER[LADDER.index(self.rung) - 1]
        if rung is Rung.PROPOSER_QUIESCED:
            # UNLOADED stops being true with the first byte read, not the last.
            if time.monotonic() < self.retry_at:
                return False
            self._loading = self._loader.submit(self._load_proposer)
        elif rung is Rung.TARGET_ONLY:
            if self._unloaded:
                return self._down()
            for engine in self.engines:
                engine.use_proposer(self._proposer)
        self.rung = rung
        return True

    def _load_proposer(self) -> None:
        self._proposer = self.load()

    def _unload(self) -> bool:
        before = resident_bytes(self._device)
        if self._proposer:
            self._unloaded, self._proposer = weakref.ref(self._proposer), None
        release_memory(self._device)
        self.freed_bytes = before - resident_bytes(self._device)
        if self._unloaded and self._unloaded():
            self.obstacle = "the proposer's memory is still in use"
            return False
        self._unloaded = None
        return True

"""The shim in each of vLLM's workers: it skips the proposer at K=0, times it, and frees it.

Its orders ride on a step's plan, which every tensor-parallel rank reads, so all act together.
"""

import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
import vllm

from specrelease_pod.fault import describe
from specrelease_pod.shim import weights
from specrelease_pod.shim.messages import Weights, WorkerNote, note_path, shared_folder
from specrelease_pod.shim.overhead import Overhead

VERSIONS = ("0.33", "0.34", "0.35", "0.36")
"""Those whose source the seams were checked against."""
ORDER = "specrelease_order"  # On a step's plan.
_FREED_METHODS = ("draft_model", "eagle", "eagle3")
_log = logging.getLogger("vllm.specrelease")


class Order(Enum):
    """For the proposer, in one step."""

    RUN = auto()
    TIME = auto()
    """It reads prompts in a step that may not speculate, which is overhead."""
    SKIP = auto()
    FREE = auto()


def is_known_version() -> bool:
    return ".".join(vllm.__version__.split(".")[:2]) in VERSIONS


class Worker:
    def init_worker_extension(self: Any) -> None:
        with contextlib.suppress(AttributeError):  # The agent then finds that it left no note.
            Proposer(self.model_runner, self.rank)


class Proposer:
    """At K=0 vLLM still runs a proposer once in each step, which would slow the baseline."""

    def __init__(self, runner: Any, rank: int) -> None:
        self._path = note_path(shared_folder(), rank)
        self._path.unlink(missing_ok=True)  # From before the container restarted.
        self._runner, self._config = runner, runner.vllm_config
        self._order = Order.RUN
        self._note: WorkerNote | None = None
        self._stopwatch, self._overhead = Stopwatch(runner.device), Overhead(shared_folder())
        self._keeps_time = rank == 0  # Ranks run side by side, so one's time is that of all.
        self._had_full_graphs = self._has_full_graphs()
        self._is_first_runner = not hasattr(runner, "speculator")
        if self._is_first_runner:
            _wrap(runner, "_input_fits_in_drafter", self._fit)
            _wrap(runner, "propose_draft_token_ids", self._timed)
        else:
            _wrap(runner.speculator, "propose", self._proposal)
        _wrap(runner, "sample_tokens", self._sample_tokens)
        _wrap(runner, "execute_model", self._execute_model)  # Last, since it turns on the rest.

    def _execute_model(self, inner: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if self._order is not Order.FREE:  # Nothing may run it after that.
            self._order = getattr(scheduler_output, ORDER, Order.RUN)
            if self._order is Order.FREE:
                self._free()
        return inner(scheduler_output, *args, **kwargs)

    def _fit(self, inner: Any, *args: Any, **kwargs: Any) -> Any:
        """The first runner has its own way around the proposer, for a request that is too long."""
        return not self._skips() and inner(*args, **kwargs)

    def _proposal(self, inner: Any, *args: Any, **kwargs: Any) -> Any:
        """The second blanks whatever it is given at K=0."""
        if not self._skips():
            return self._timed(inner, *args, **kwargs)
        return self._runner.req_states.draft_tokens[args[0].idx_mapping]

    def _timed(self, inner: Any, *args: Any, **kwargs: Any) -> Any:
        work = functools.partial(inner, *args, **kwargs)
        is_timed = self._keeps_time and self._order is Order.TIME
        return self._stopwatch.time(work) if is_timed else work()

    def _sample_tokens(self, inner: Any, *args: Any, **kwargs: Any) -> Any:
        output = inner(*args, **kwargs)
        if self._stopwatch.is_idle:
            return output

        def get_output() -> Any:
            del output.get_output
            return self._after_telling_overhead(output.get_output())

        if not hasattr(output, "get_output"):
            return self._after_telling_overhead(output)
        with contextlib.suppress(AttributeError):  # The agent then finds that nothing is timed.
            output.get_output = get_output
        return output

    def _after_telling_overhead(self, output: Any) -> Any:
        """The second runner drafts after its output has left, so that delays the next step's."""
        self._overhead.add(self._stopwatch.pop_seconds())
        return output

    def _skips(self) -> bool:
        skips = self._order in (Order.SKIP, Order.FREE)
        if skips and self._note is None:
            self._tell(Weights.LOADED if self._can_free() else Weights.KEPT)
        return skips

    def _can_free(self) -> bool:
        config = self._config
        try:
            offload = config.offload_config
            # Each of these holds the weights, or writes to them, outside the proposer's step.
            has_other_owner = (
                config.model_config.enable_sleep_mode
                or config.model_config.enable_cumem_allocator
                or config.parallel_config.enable_eplb
                or config.weight_transfer_config
                or offload.uva.cpu_offload_gb
                or offload.prefetch.offload_group_size
            )
            is_known = is_known_version() and config.speculative_config.method in _FREED_METHODS
            return is_known and not has_other_owner and weights.can_free(*self._models())
        except Exception as error:
            _log.warning("the proposer's weights cannot be freed in place: %s", describe(error))
            return False

    def _free(self) -> None:
        """It must never end a stream."""
        try:
            freed, left = weights.free(*self._models())
            _log.info("freed %d bytes of the proposer's weights, and %d are left", freed, left)
            self._tell(Weights.STUCK if left else Weights.FREED, freed)
        except Exception as error:
            _log.error("freeing the proposer's weights failed with %s", describe(error))
            self._tell(Weights.STUCK)

    def _models(self) -> tuple[Any, Any]:
        return self._runner.get_draft_model(), self._runner.get_model()

    def _tell(self, state: Weights, freed_bytes: int = 0) -> None:
        workers = self._config.parallel_config.world_size
        self._note = WorkerNote(workers, state, freed_bytes, self._doubt())
        with contextlib.suppress(OSError):
            self._note.write(self._path)

    def _doubt(self) -> str | None:
        """What slows the target itself at K=0 cannot be timed apart from it."""
        if self._is_first_runner and self._runner.device.type != "cpu":
            lost = "its first model runner gives up full CUDA graphs or asynchronous scheduling"
        elif self._had_full_graphs and not self._has_full_graphs():
            lost = "it gave up full CUDA graphs as it loaded"
        else:
            return None
        return f"{lost}, at K=0 too, which would flatter speculation"

    def _has_full_graphs(self) -> bool:
        mode = self._config.compilation_config.cudagraph_mode
        return bool(mode and mode.has_full_cudagraphs())


class Stopwatch:
    """A device runs behind its host, so its own events time it. Nothing waits for them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spans: deque[tuple[Any, Any]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._spans

    def time(self, work: Callable[[], Any]) -> Any:
        began = self._mark()
        result = work()
        self._spans.append((began, self._mark()))
        return result

    def pop_seconds(self) -> float:
        """Of the work that has ended."""
        milliseconds = 0.0
        while self._spans and self._spans[0][1].query():
            began, ended = self._spans.popleft()
            milliseconds += began.elapsed_time(ended)
        return milliseconds / 1000

    def _mark(self) -> Any:
        if self._device.type == "cpu":
            return _HostEvent()
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event


class _HostEvent:
    def __init__(self) -> None:
        self._time = time.monotonic()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._time - self._time)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))

"""The shim in vLLM's scheduler: each step runs under a permit, and leaves its record."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import vllm
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from specrelease_pod.fault import Fault, FaultKind, describe
from specrelease_pod.permit import PermitMode
from specrelease_pod.shim.link import AgentLink
from specrelease_pod.shim.messages import SOCKET, Hello, shared_folder
from specrelease_pod.shim.overhead import Overhead
from specrelease_pod.shim.switch import Flight, Switch
from specrelease_pod.shim.vllm_worker import ORDER, VERSIONS, Order, is_known_version

WRAPPED = ("schedule", "update_from_output", "add_request", "_free_request")
READ = ("dynamic_sd_lookup", "running", "requests", "max_num_running_reqs")


def scheduler(*args: Any, vllm_config: Any, **kwargs: Any) -> Any:
    """The one that vLLM would have made."""
    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    made = kind(*args, vllm_config=vllm_config, **kwargs)
    try:
        hello = Hello(_refusal(made, vllm_config))
        hello = hello if hello.refusal else Hello(doubt=_doubt(made, vllm_config))
    except Exception as error:
        hello = Hello(f"its settings could not be read: {describe(error)}")
    link = AgentLink(shared_folder() / SOCKET, hello, lambda terms: switch.accept(terms))
    switch = Switch(link.send)
    if not hello.refusal:
        Governed(made, switch, link.send)
    link.start()
    return made


def _refusal(made: Any, config: Any) -> str | None:
    if missing := [name for name in (*WRAPPED, *READ) if not hasattr(made, name)]:
        return f"the scheduler of version {vllm.__version__} has no {missing[0]}"
    if config.parallel_config.data_parallel_size > 1:
        return "its data-parallel ranks can deadlock if they disagree on K"
    if config.parallel_config.pipeline_parallel_size > 1:
        return "its pipeline has several batches of drafts under way at once"
    return None


def _doubt(made: Any, config: Any) -> str | None:
    if not is_known_version():
        return f"the shim knows versions {VERSIONS[0]} to {VERSIONS[-1]}, not {vllm.__version__}"
    has_graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    if has_graphs and 0 not in (made.dynamic_sd_lookup or ())[1:]:
        return "no CUDA graph is for K=0, which flatters speculation: raise runtime.maxBatch"
    return None


class Governed:
    def __init__(self, made: Any, switch: Switch, send: Callable[..., None]) -> None:
        self._scheduler = made
        self._switch = switch
        self._send = send
        self._flights: dict[int, Flight] = {}
        self._asked = 0
        """The drafts that the last step's proposer was to make. Any more are not drafts."""
        self._freed: list[Any] | None = None
        self._faulted_at = -math.inf
        self._has_proposer = True
        self._overhead = Overhead(shared_folder())
        for name in WRAPPED:
            setattr(made, name, functools.partial(getattr(self, name), getattr(made, name)))

    def schedule(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = self._scheduler
        most_requests = min(len(made.requests), made.max_num_running_reqs)
        flight = self._switch.begin(most_requests if self._has_proposer else 0)
        # The lookup stops the proposer from the next step on, and trimming stops this one.
        made.dynamic_sd_lookup = _lookup(flight.depth, made.max_num_running_reqs)
        depth = min(flight.depth, self._asked)
        for request in made.running:
            if drafts := request.spec_token_ids:
                # By copying: under asynchronous scheduling, requests share one list.
                request.spec_token_ids = drafts[: depth * flight.covers(request.request_id)]
        plan = inner(*args, **kwargs)
        if not plan.num_scheduled_tokens:
            self._switch.cancel(flight)
            return plan
        self._flights[id(plan)], self._asked = flight, flight.depth
        with self._guard():
            self._note(plan, flight)
        return plan

    def _note(self, plan: Any, flight: Flight) -> None:
        drafts = plan.scheduled_spec_decode_tokens
        read = (n - len(drafts.get(name, ())) for name, n in plan.num_scheduled_tokens.items())
        flight.batch = len(plan.num_scheduled_tokens)
        flight.prompt_tokens = sum(tokens for tokens in read if tokens > 1)
        self._has_proposer &= not flight.terms.unload
        setattr(plan, ORDER, _order(flight) if self._has_proposer else Order.FREE)
        if any(len(it) > flight.depth * flight.covers(name) for name, it in drafts.items()):
            self._fault(FaultKind.INVALID_PROPOSAL, "drafts were scheduled that no permit allowed")

    def update_from_output(self, inner: Callable[..., Any], plan: Any, *args: Any) -> Any:
        freed: list[Any] = []
        self._freed = freed
        by_client = inner(plan, *args)
        self._freed = None
        with self._guard():
            if flight := self._flights.pop(id(plan), None):
                waiting = len(self._scheduler.requests) - len(self._scheduler.running)
                self._switch.end(flight, _made(plan, by_client), waiting, self._overhead.take())
        for request in freed:
            self._depart(request)
        return by_client

    def add_request(self, inner: Callable[..., Any], request: Any) -> Any:
        with self._guard():
            lora = request.lora_request
            self._switch.arrive(request.request_id, lora.lora_name if lora else "")
        return inner(request)

    def _free_request(
        self, inner: Callable[..., Any], request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._freed is None:
            self._depart(request)
        else:
            self._freed.append(request)
        return inner(request, *args, **kwargs)

    def _depart(self, request: Any) -> None:
        with self._guard():
            self._switch.depart(request.request_id, failed=request.status.name == "FINISHED_ERROR")

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Keeping records must never end a stream."""
        try:
            yield
        except Exception as error:
            self._fault(FaultKind.PROPOSER_FAILED, f"the shim failed with {describe(error)}")

    def _fault(self, kind: FaultKind, message: str) -> None:
        if (now := time.monotonic()) > self._faulted_at + 1:
            self._faulted_at = now
            self._send(Fault(kind, message))


def _order(flight: Flight) -> Order:
    # A draft model that missed a prompt would guess badly for as long as that stays cached.
    if not (flight.depth or (flight.prompt_tokens and not flight.terms.quiet)):
        return Order.SKIP
    return Order.RUN if flight.mode is PermitMode.ON else Order.TIME


@functools.cache
def _lookup(depth: int, most_requests: int) -> list[int]:
    return [depth] * (most_requests + 1)


def _made(plan: Any, by_client: Any) -> Iterator[tuple[str, int, int]]:
    drafts = plan.scheduled_spec_decode_tokens
    for outputs in by_client.values():
        for it in outputs.outputs:
            if it.new_token_ids:
                yield it.request_id, len(it.new_token_ids), len(drafts.get(it.request_id, ()))

"""Proves a shim on the live engine, by the engine's own counters. Only our requests speculate.

Before any pod takes a request, it sends one at K=0. The engine's counter must show no draft, and
the shim's records must hold every token and the proposer's time. To certify, one pod, whose clients
stay at K=0:

1. gives nine greedy answers at K=0, with no draft counted;
2. speculates, and is taken down the ladder in mid-reply, after which no draft may follow;
3. speculates again. Its count of drafts must equal the engine's, and at most two answers may
   differ.

The agent's own requests carry a random mark in their ID. A permit can be for those alone, which is
how this and replay speculate beside clients who do not.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from specrelease_api.bundle import Bundle, Method, WantedControl
from specrelease_api.ladder import LADDER, Rung
from specrelease_api.receipts import (
    ControlName,
    DrillReport,
    Receipt,
    probed_receipt,
    why_probes_prove_nothing,
)
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.live.port import ShimPort
from specrelease_pod.agent.probe import TEXTS, answer, probe
from specrelease_pod.permit import PermitMode
from specrelease_pod.records import RoundRecord
from specrelease_pod.shim.messages import Weights

_PATIENCE_SECONDS = 20
_POLL_SECONDS = 0.02
_DRILL_TOKENS = 64


class Unswitchable(Exception):
    """The shim cannot be trusted on this engine, however often it is tried."""


class Unproven(Exception):
    """Nothing was shown either way."""


class Proof:
    def __init__(
        self, sealed: Bundle, engine: StockEngine, port: ShimPort, steer: Callable[[], None]
    ) -> None:
        """`steer` sends `mode` and `quiet` to the shim."""
        self.mode: PermitMode | None = None
        """For our own requests, while a proof runs."""
        self.quiet = False
        self.fault: str | None = None
        self._sealed = sealed
        self._engine = engine
        self._port = port
        self._steer = steer
        self._drafted = self._committed = self._prompt_tokens = 0
        self._overhead = 0.0

    @property
    def lowest_rung(self) -> Rung:
        """Freeing weights is for good, so it is not rehearsed: each worker says that it can."""
        if not (notes := self._port.notes()):
            return Rung.TARGET_ONLY
        has_weights = self._sealed.proposer.method is not Method.NGRAM
        keeps_them = has_weights and any(it.weights is Weights.KEPT for it in notes)
        return Rung.PROPOSER_QUIESCED if keeps_them else Rung.UNLOADED

    def count(self, record: RoundRecord) -> None:
        self._drafted += sum(it.drafted for it in record.requests)
        self._committed += sum(it.committed for it in record.requests if it.request_id < 0)
        self._prompt_tokens += record.prompt_tokens
        self._overhead += record.overhead

    async def check(self) -> None:
        """Before any pod serves. It makes no draft, so a proposer that crashes cannot stop it."""
        if not await _until(lambda: self._port.hello) or not (hello := self._port.hello):
            raise Unswitchable("its shim did not answer")
        insists = self._sealed.runtime.control is WantedControl.LIVE
        if why := hello.refusal or (None if insists else hello.doubt):
            raise Unswitchable(why)
        with self._steering():
            before, committed = await self._counts(), self._committed
            await self._set(PermitMode.OFF)
            reply, text = await answer(self._engine, TEXTS[0])
            if text is None:
                raise Unproven("the engine fails requests to /v1/completions; see its log")
            if not await _until(lambda: self._committed - committed >= reply.tokens):
                raise Unswitchable("its shim's records miss tokens that it output")
            await self._compare(before, none_allowed=True)
        if not insists and (why := self._why_k_0_is_slow()):
            raise Unswitchable(why)

    def _why_k_0_is_slow(self) -> str | None:
        if not (notes := self._port.notes()):
            return "its proposer runs at K=0 too, which would flatter speculation"
        is_running = all(it.weights in (Weights.LOADED, Weights.KEPT) for it in notes)
        if is_running and self._prompt_tokens and not self._overhead:
            return "its proposer's time at K=0 is not measured, which would flatter speculation"
        return next((it.doubt for it in notes if it.doubt), None)

    async def certify(self) -> Receipt:
        """Off, on and off again in mid-reply, then on: drafts must stop and resume."""
        engine = self._engine
        with self._steering():
            before = await self._counts()
            await self._set(PermitMode.OFF)
            plain = await probe(engine)
            _, whole = await answer(engine, TEXTS[0], _DRILL_TOKENS)
            await self._compare(before, none_allowed=True)
            drilled = await self._drill()
            await self._set(PermitMode.ON)
            speculative = await probe(engine)
            await self._compare(before)
        plain = plain.replace(answers=(*plain.answers, whole))
        speculative = speculative.replace(answers=(*speculative.answers, drilled))
        if obstacle := why_probes_prove_nothing(self._sealed, plain, speculative):
            raise Unproven(obstacle[1])
        rungs = LADDER[: LADDER.index(self.lowest_rung) + 1]
        drill = DrillReport(rungs=rungs, requests=1, failures=0, freed_bytes=0)
        receipt = probed_receipt(self._sealed, plain, speculative)
        return receipt.replace(control=ControlName.LIVE, drill=drill)

    async def _drill(self) -> str | None:
        await self._set(PermitMode.ON)
        drafted = self._drafted
        async with asyncio.TaskGroup() as tasks:
            asking = tasks.create_task(answer(self._engine, TEXTS[0], _DRILL_TOKENS))
            await _until(lambda: self._drafted > drafted or asking.done())
            with contextlib.suppress(Unproven):  # A group would hide it. The next `_set` tells.
                await self._set(PermitMode.OFF, quiet=True)
            drafted = self._drafted
        if self._port.is_settled and self._drafted > drafted:
            raise Unswitchable("it went on drafting in mid-reply after it was told to stop")
        return asking.result()[1]

    async def _set(self, mode: PermitMode, *, quiet: bool = False) -> None:
        self.mode, self.quiet = mode, quiet
        self._steer()
        if not await _until(lambda: self._port.hello and self._port.is_settled):
            raise Unproven("the engine did not take up a permit")

    async def _counts(self) -> tuple[int, int]:
        """Drafts so far, by the engine and by its shim."""
        if not (metrics := await self._engine.metrics()):
            raise Unproven("the engine gives no metrics")
        return self._engine.drafts(metrics).proposed, self._drafted

    async def _compare(self, before: tuple[int, int], *, none_allowed: bool = False) -> None:
        """The two counts come by different ways, so either may lag."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self.fault:
            theirs, ours = (
                now - then for now, then in zip(await self._counts(), before, strict=True)
            )
            if theirs < 0:
                raise Unproven("the engine restarted")
            if theirs and none_allowed:
                raise Unswitchable(f"it verified {theirs} drafts at K=0")
            if theirs == ours:
                return
            if time.monotonic() > deadline:
                raise Unswitchable(f"it counted {theirs} drafts where its shim counted {ours}")
            await asyncio.sleep(10 * _POLL_SECONDS)
        raise Unswitchable(self.fault)

    @contextlib.contextmanager
    def _steering(self) -> Iterator[None]:
        self.fault = None
        try:
            yield
        except Unproven:
            if self.fault:
                raise Unswitchable(self.fault) from None
            raise
        finally:
            self.mode = None


async def _until(holds: Callable[[], object]) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not holds() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    return bool(holds())

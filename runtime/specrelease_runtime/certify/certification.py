"""One certification: correctness, a profile, the rollback drill and a replay. It only measures."""

import itertools
import time
from collections.abc import Callable, Sequence

from specrelease_api.ladder import Rung
from specrelease_api.receipts import (
    CorrectnessReport,
    DrillReport,
    Profile,
    Receipt,
    ReplayReport,
    Saturation,
)
from specrelease_pod.fault import describe
from specrelease_runtime.certify.bench import Bench, Steps
from specrelease_runtime.certify.closed_loop import ClosedLoop
from specrelease_runtime.certify.profiler import Grid, Profiler
from specrelease_runtime.certify.saturation import SaturationRun
from specrelease_runtime.engine.request import Request, Sampling
from specrelease_runtime.engine.rescore import Transcript, rescore
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.proposers.scripted import ScriptedProposer

BUDGET_SECONDS = 180.0
_SPARE_SECONDS = 20.0
_PROMPT_TOKENS = 32
_SAMPLINGS = (
    Sampling(),
    Sampling(),
    Sampling(seed=1, temperature=0.7),
    Sampling(
        seed=2,
        temperature=0.9,
        top_p=0.9,
        top_k=40,
        min_p=0.01,
        frequency_penalty=0.1,
        repetition_penalty=1.05,
        logit_bias=((0, -1.0),),
        logprobs=2,
    ),
)


class _ObstacleError(Exception):
    pass


class Certifier:
    """While it lasts it moves the ladder itself, and live requests must stay at K=0."""

    def __init__(
        self,
        target: LoadedTarget,
        ladder: Ladder,
        prompts: Sequence[Sequence[int]],
        tolerance: float,
        peak_load: Callable[[Profile], ClosedLoop | None] | None = None,
    ) -> None:
        """`peak_load` makes the traffic to saturate the pod with, given the profile."""
        self._peak_load = peak_load
        self.receipt: Receipt | None = None
        self.obstacle: str | None = None
        self.is_running = True
        self._target = target
        self._ladder = ladder
        self._tolerance = tolerance
        self._depth = target.settings.max_depth
        self._deadline = time.monotonic() + BUDGET_SECONDS
        context = target.limits.max_context
        # Enough that a request outlasts a full speculative round and then the whole drill.
        tokens = min(2 * self._depth + 10, context * 3 // 4)
        prompt_tokens = min(_PROMPT_TOKENS, context - tokens)
        self._requests = [
            Request(
                id=0,
                prompt=tuple(prompt[-prompt_tokens:]),
                max_tokens=tokens,
                sampling=sampling,
                audited=True,
                release_id=target.settings.release_id,
            )
            for prompt, sampling in zip(prompts, itertools.cycle(_SAMPLINGS))
        ]
        self._bench, self._scripted = Bench(target), Bench(target)
        ladder.join(self._bench.engine)
        self._steps = self._run()

    def step(self) -> bool:
        """At most one round. False means that it is waiting."""
        try:
            if time.monotonic() > self._deadline:
                raise _ObstacleError(f"it took more than {BUDGET_SECONDS:.0f} seconds")
            return next(self._steps)
        except StopIteration as done:
            self.receipt = done.value
        except _ObstacleError as error:
            self.obstacle = f"certification stopped: {error}"
        except Exception as error:  # Live requests must outlive any fault in measuring.
            self.obstacle = f"certification stopped: {describe(error)}"
        self.close()
        return True

    def close(self) -> None:
        if not self.is_running:
            return
        self.is_running = False
        self._steps.close()
        self._bench.clear()
        self._scripted.clear()
        self._ladder.leave(self._bench.engine)
        while Rung.TARGET_ONLY.is_below(self._ladder.rung):
            self._ladder.step_toward(Rung.TARGET_ONLY)

    def _run(self) -> Steps[Receipt]:
        kernels, limits = self._target.model.kernels, self._target.limits
        yield from self._climb()
        baseline = self._bench.start(self._requests)
        yield from self._bench.finish(0)
        correctness = yield from self._compare(baseline)
        profile = yield from self._profile()
        drill = yield from self._drill(baseline)
        replay = ReplayReport(
            baseline_tokens_per_second=(yield from self._replay(0)),
            speculative_tokens_per_second=(yield from self._replay(self._depth)),
            saturation=(yield from self._saturate(profile)),
        )
        failed_rounds = self._bench.failed_rounds + self._scripted.failed_rounds
        failures = min(correctness.failures + failed_rounds, correctness.requests)
        return Receipt(
            release_id=self._target.settings.release_id,
            hardware=kernels.hardware_class,
            row_invariant=kernels.row_invariant,
            kv_tokens=limits.kv_tokens,
            kv_tokens_needed=limits.kv_tokens_needed,
            profile=profile,
            correctness=correctness.replace(failures=failures),
            drill=drill,
            replay=replay,
        )

    def _compare(self, baseline: list[Transcript]) -> Steps[CorrectnessReport]:
        runs = self._bench.start(self._requests)
        yield from self._bench.finish(self._depth)
        if self._depth:
            scripted = self._scripted.start(self._requests)
            script = {a.request.id: b.tokens for a, b in zip(scripted, baseline, strict=True)}
            vocabulary = self._target.limits.vocabulary
            self._scripted.engine.use_proposer(ScriptedProposer(script, vocabulary))
            yield from self._scripted.finish(self._depth)
            runs += scripted
        return CorrectnessReport(
            requests=len(runs),
            failures=(yield from self._count_failures(runs, baseline)),
            proposed=sum(run.accepted + run.rejected for run in runs),
            accepted=sum(run.accepted for run in runs),
        )

    def _profile(self) -> Steps[Profile]:
        profiler = Profiler(self._target, Grid.short(self._target))
        yield from profiler.beside(self._ladder)
        self._bench.failed_rounds += profiler.failure is not None
        return profiler.profile()

    def _drill(self, baseline: list[Transcript]) -> Steps[DrillReport]:
        bench, ladder = self._bench, self._ladder
        runs = bench.start(self._requests)
        while bench.is_busy and max(len(run.tokens) for run in runs) < 2:
            yield from bench.round(self._depth)
        rungs = []
        while ladder.step_toward(Rung.UNLOADED):
            rungs.append(ladder.rung)
            yield from bench.round(0)
        freed_bytes = ladder.freed_bytes
        yield from self._climb()
        yield from bench.finish(self._depth)
        failures = yield from self._count_failures(runs, baseline)
        return DrillReport(
            rungs=tuple(rungs), requests=len(runs), failures=failures, freed_bytes=freed_bytes
        )

    def _replay(self, depth: int) -> Steps[float]:
        bench, before = self._bench, self._bench.seconds
        runs = bench.start(self._requests[:2])
        yield from bench.finish(depth)
        return sum(len(run.tokens) for run in runs) / max(bench.seconds - before, 1e-9)

    def _saturate(self, profile: Profile) -> Steps[Saturation | None]:
        loop = self._peak_load(profile) if self._peak_load else None
        if loop is None or self._bench.failed_rounds:
            return None
        run = SaturationRun(loop, give_up_at=self._deadline - _SPARE_SECONDS)
        self._ladder.join(loop.engine)
        try:
            return (yield from run.measure())
        finally:
            self._bench.failed_rounds += run.failed_rounds
            loop.engine.cancel_all()
            self._ladder.leave(loop.engine)

    def _climb(self) -> Steps[None]:
        ladder = self._ladder
        while ladder.rung is not Rung.ENABLED:
            moved = ladder.step_toward(Rung.ENABLED)
            if ladder.obstacle and not ladder.is_loading:
                raise _ObstacleError(ladder.obstacle)
            yield moved

    def _count_failures(self, runs: list[Transcript], baseline: list[Transcript]) -> Steps[int]:
        coupled = self._target.settings.algorithm is Algorithm.COUPLED
        failures = 0
        for run, expected in zip(runs, itertools.cycle(baseline)):
            if len(run.tokens) != run.request.max_tokens:
                failures += 1
            elif not self._tolerance and (coupled or not run.request.sampling.temperature):
                failures += (run.tokens, run.logprobs) != (expected.tokens, expected.logprobs)
            else:
                failures += (yield from rescore(self._target, run, self._tolerance)) is not None
        return failures

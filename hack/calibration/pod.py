"""The simulated pod of pod.c, and candidates whose true gain on it is known.

A candidate's true gain is the goodput of four days of a load with speculation always on, over the
same days with it always off. Its fixed cost is solved for that gain, and a canary starts at a
random time in those days. The gate's defaults were tuned on other seeds.

The simulation follows the governor's rules but does not run its code. test_governor.py drives the
real governor over the same requests, and checks that both take as long and read the same gain.
"""

import ctypes
import functools
import math
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import brentq

from hack.calibration.loads import Load
from specrelease_api.blocks import Block, Day, Moments, Pace, Pair, PodDemand, level_of
from specrelease_api.canary import Gate
from specrelease_api.receipts import Saturation
from specrelease_evidence.saturation import MOST_PAIRS, is_enough
from specrelease_evidence.table import Array, Table
from specrelease_pod.governor.demand import day_of

_COLUMNS, _BUCKETS, _LEVELS = 5, 320, 48
_PARTS = (_COLUMNS, _BUCKETS, _BUCKETS, 2 * _LEVELS, 1, _LEVELS)
"""Of a block: its sums, two histograms, its sums by level, and its pair's demand."""
_WARM_UP_SECONDS = 60.0
_REPLAY_ROUNDS = 3
_TOKENS_IN_A_ROUND = 2.3
"""Of the mean request, at four drafts."""


@dataclass(frozen=True)
class Model:
    """A round takes `fixed` seconds plus `each` for every request in it."""

    fixed: float = 0.010
    each: float = 0.0005
    speculative_fixed: float = 0.010
    speculative_each: float = 0.0005
    speculates_up_to: float = math.inf
    """Larger batches run at K=0, as under a depth controller."""
    prefill: float = 40e-6
    """Seconds for each token of a prompt."""
    batch_cap: float = 32
    speed_noise: float = 0.03
    """The deviation of the machine's speed, which changes every ten seconds."""
    exposure: float = 0.25
    block_seconds: float = Gate().block_seconds
    block_decode_times: float = Gate().block_decode_times
    least_concurrency: float = 0
    failures: float = 0
    """The share of requests that fail."""
    speculative_failures: float = 0


def flat(cost: float) -> Model:
    """Its rounds cost the same multiple of a plain one at every load."""
    return Model(speculative_fixed=cost * Model.fixed, speculative_each=cost * Model.each)


def fading(cost: float, row_cost: float = 2.8) -> Model:
    """Drafts take rows, so its gain falls as the batch grows."""
    return Model(speculative_fixed=cost * Model.fixed, speculative_each=row_cost * Model.each)


def adaptive(cost: float) -> Model:
    """Fading, with K=0 from the batch at which it would begin to lose."""
    model = fading(cost)
    saved = _TOKENS_IN_A_ROUND * model.fixed - model.speculative_fixed
    lost = model.speculative_each - _TOKENS_IN_A_ROUND * model.each
    return replace(model, speculates_up_to=saved / lost)


def slowed(model: Model, factor: float) -> Model:
    times = ("fixed", "each", "speculative_fixed", "speculative_each", "prefill")
    return replace(model, **{name: factor * getattr(model, name) for name in times})


def true_gain(model: Model, load: Load) -> float:
    """In percent: the whole tape with speculation always on, over the same with it always off."""
    return 100 * (_goodput(model, load, True) / _goodput(model, load, False) - 1)


def with_gain(family: Callable[[float], Model], percent: float, load: Load) -> Model:
    plain = _goodput(Model(), load, False)

    def excess(cost: float) -> float:
        return plain * (1 + percent / 100) / _goodput(family(cost), load, True) - 1

    return family(brentq(excess, 0.8, 3.5, xtol=5e-4))


class Pod:
    def __init__(self, model: Model, load: Load, time: float, seed: int, *, promoted: bool = False):
        self._model, self._load = model, load
        self._paces = np.zeros((2, _LEVELS, 2, len(Moments.model_fields)))
        self._state = ctypes.create_string_buffer(_library().pod_size())
        _library().start(
            self._state,
            _packed(model),
            load.tape.ctypes,
            ctypes.c_int64(len(load.tape)),
            ctypes.c_int64(load.request_at(time)),
            ctypes.c_uint64(seed),
            promoted,
            ctypes.c_double(_WARM_UP_SECONDS),
        )

    def goodput(self, speculating: bool) -> float:
        seconds = ctypes.c_double(self._load.seconds)
        return float(_library().goodput(self._state, speculating, seconds))

    def start_timing(self) -> None:
        _library().time_into(self._state, self._paces.ctypes)

    def paces(self) -> list[Pace]:
        paces = []
        for waiting, level in np.argwhere(self._paces[..., 0, 0]).tolist():
            rows = self._paces[waiting, level].tolist()
            goodput, ttft = (Moments(count=n, total=t, squares=s) for n, t, s in rows)
            paces.append(Pace(level=level, with_waiting=waiting, goodput=goodput, ttft=ttft))
        return paces

    def speculate_until(self, seconds: float) -> None:
        _library().goodput(self._state, True, ctypes.c_double(seconds))

    def run_pairs(self, blocks: Array) -> float:
        """Fills `blocks`, and returns the seconds since the canary began."""
        return float(_library().canary(self._state, blocks.ctypes, ctypes.c_int64(len(blocks))))

    def run_arm(self, blocks: Array, *, speculating: bool) -> None:
        _library().one_arm(self._state, blocks.ctypes, ctypes.c_int64(len(blocks)), speculating)

    def hold_back(self, blocks: Array) -> None:
        _library().holdback(self._state, blocks.ctypes)

    def await_load(self, concurrency: float) -> None:
        _library().await_load(self._state, ctypes.c_double(concurrency))

    def serve_a_day(self) -> Day:
        """At K=0, as the serving revision of a service that does not speculate yet."""
        hours, sums = [], np.empty(1 + _LEVELS)
        for hour in range(1, 25):
            _library().goodput(self._state, False, ctypes.c_double(3600 * hour))
            _library().pop_demand(self._state, sums.ctypes)
            weights = {level: it for level, it in enumerate(sums[1:].tolist()) if it}
            hours.append(PodDemand(request_seconds=sums[0], weights=weights))
        return day_of(hours)

    def saturate(self) -> Saturation:
        blocks, rounds = new_blocks(MOST_PAIRS), ctypes.c_int64(_REPLAY_ROUNDS)
        _library().saturate(self._state, blocks.ctypes, ctypes.c_int64(len(blocks)), rounds)
        pairs: list[Pair] = []
        while not is_enough(pairs):
            speculative, baseline = (
                Block(seconds=seconds, tokens=tokens, request_seconds=request_seconds)
                for seconds, tokens, request_seconds in blocks[len(pairs), :, :3].tolist()
            )
            pairs.append(Pair(ended_at=0, speculative=speculative, baseline=baseline))
        return Saturation(concurrency=int(self._model.batch_cap), pairs=tuple(pairs))


def new_blocks(pairs: int) -> Array:
    return np.empty((pairs, 2, sum(_PARTS)))


def table_of(blocks: Array) -> Table:
    def occupied(histograms: Array) -> Array:
        buckets = np.flatnonzero(histograms.sum(axis=(0, 1)))
        return histograms[..., buckets[0] : buckets[-1] + 1] if len(buckets) else histograms

    sums, tpot, ttft, by_level, demand, weights = np.split(blocks, np.cumsum(_PARTS[:-1]), axis=2)
    none, used = np.zeros((len(blocks), 2)), level_of(int(Model.batch_cap)) + 1
    seconds, tokens, request_seconds, requests, errors = sums.transpose(2, 0, 1)
    return Table(
        *(seconds, tokens, request_seconds, requests, errors, none, none),
        tpot=occupied(tpot),
        ttft=occupied(ttft),
        by_level=by_level.reshape(-1, 2, 2, _LEVELS)[..., :used],
        weights=weights[:, 0, :used],
        demand=demand[:, 0, 0],
        has_levels=np.full(len(blocks), True),
    )


def _goodput(model: Model, load: Load, speculating: bool) -> float:
    return Pod(model, load, 0, seed=2**63 // 7, promoted=speculating).goodput(speculating)


@functools.cache
def _packed(model: Model) -> "ctypes.Array[ctypes.c_double]":
    values = astuple(model)
    return (ctypes.c_double * len(values))(*values)


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder, "pod.so")
        compiler = os.environ.get("CC", "cc")
        flags = ["-O2", "-ffp-contract=off", "-shared", "-fPIC"]
        subprocess.run([compiler, *flags, "-o", built, source, "-lm"], check=True)
        library = ctypes.CDLL(str(built))
    library.goodput.restype = library.canary.restype = ctypes.c_double
    return library

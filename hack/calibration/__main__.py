"""Prints the gate's error rates on a simulated pod, as tables for docs/figures.md."""

import argparse
import statistics
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from hack.calibration import between_pods, between_revisions, loads, pod, trials
from hack.calibration.loads import DAY, Load
from hack.calibration.rates import rate, row
from specrelease_api.canary import Gate
from specrelease_evidence.records import UnreadableData

_TAPE_DAYS = 4
_GOOD_SECONDS = 10 * DAY
_POOLED_PAIRS = 10_000


@dataclass(frozen=True)
class Case:
    name: str
    family: Callable[[float], pod.Model]
    gain: float
    gate: Gate = field(default_factory=Gate)
    starts_quiet: bool = False
    is_first_release: bool = False
    failures: tuple[float, float] = (0, 0)
    """The shares of requests that fail at K=0, and with speculation."""


def cases(load: Load) -> Iterator[Case]:
    margin = Gate().min_gain_percent
    # Under bursts the rule for peak load stops most fading candidates, but not flat ones.
    for family in (pod.flat, pod.fading) if load.name in ("bursty", "tenants") else (pod.fading,):
        yield Case(family.__name__, family, 0)
        yield Case(family.__name__, family, margin)
    yield Case("adaptive", pod.adaptive, 20)
    if load.name in ("steady", "bursty"):
        yield Case("fading", pod.fading, -20)
    if load.name == "steady":
        yield Case("adaptive; 2% of requests fail", pod.adaptive, 20, failures=(0.02, 0.02))
        yield Case("adaptive; it fails 8% more", pod.adaptive, 20, failures=(0.02, 0.1))
    if load.name == "bursty":
        yield Case("adaptive", pod.adaptive, margin)
        yield Case("flat", pod.flat, 200)
    if load.name in ("steady", "bursty"):
        yield Case("adaptive, a first release", pod.adaptive, 20, is_first_release=True)
    if load.name in ("bursty", "drifting"):
        yield Case("adaptive, a first release", pod.adaptive, margin, is_first_release=True)
    if load.name == "drifting":
        steep = partial(pod.fading, row_cost=4)
        yield Case("steep, in the quietest hour", steep, -10, starts_quiet=True)
        yield Case("adaptive", pod.adaptive, margin)
        yield Case("adaptive, `minConcurrency: 10`", pod.adaptive, margin, Gate(min_concurrency=10))


def canary_row(case: Case, load: Load, count: int, seed: int) -> str:
    rng = _random(seed, load.name, case.name, case.gain)
    model = pod.with_gain(case.family, case.gain, load)
    model = replace(model, failures=case.failures[0], speculative_failures=case.failures[1])
    starts = rng.uniform(0, load.seconds, count)
    if case.starts_quiet:
        starts = DAY * (starts // DAY) + rng.uniform(-1800, 1800, count)
    endings = trials.canaries(
        model, load, case.gate, rng, starts, is_first_release=case.is_first_release
    )
    gains = [ending.gain for ending in endings if ending.gain]
    return row(
        load.name,
        case.name,
        f"{case.gain:+g}%",
        rate(ending.promoted for ending in endings),
        rate(ending.disabled for ending in endings),
        f"{statistics.mean(ending.gain_proven for ending in endings):.1%}",
        f"{statistics.median(ending.seconds for ending in endings) / 60:.0f}",
        rate(ending.first_estimate > case.gate.min_gain_percent for ending in endings),
        rate(ending.first_estimate < 0 for ending in endings),
        f"{statistics.median(it.estimate for it in gains):+.1f}%",
        f"{statistics.mean(it.lower <= case.gain <= it.upper for it in gains):.0%}",
    )


def holdback_row(load: Load, count: int, seed: int) -> str:
    rng = _random(seed, load.name, "holdback")
    good, idle, edge, bad = (
        trials.holdback_pool(pod.with_gain(family, gain, load), load, rng, _POOLED_PAIRS)
        for family, gain in (
            (pod.adaptive, 20),
            (pod.flat, 0),
            (pod.flat, -Gate().allowed_loss_percent),
            (pod.fading, -20),
        )
    )
    unchanging = [trials.holdbacks((it, it), 0, load, rng, count) for it in (good, idle, edge)]
    delays = trials.holdbacks((good, bad), _GOOD_SECONDS, load, rng, count)[0] - _GOOD_SECONDS
    return row(
        load.name,
        *(rate(np.isfinite(alarms)) for alarms, _ in unchanging),
        f"{np.median(delays) / 3600:.1f}",
        f"{unchanging[0][1]:.2f}%",
    )


def _random(seed: int, *names: object) -> np.random.Generator:
    """Each row has its own stream, so it is the same whichever others are run."""
    return np.random.default_rng([seed, zlib.crc32(repr(names).encode())])


def _print_table(heads: Iterable[str], rows: Iterable[str]) -> None:
    heads = list(heads)
    print("", row(*heads), row(*["---"] * len(heads)), sep="\n")
    for line in rows:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hack.calibration", description=__doc__)
    parser.add_argument("--trace", type=Path, help="arrival times, as CSV or JSON Lines")
    parser.add_argument(
        "--load", choices=["steady", "bursty", "drifting", "tenants", "trace"], action="append"
    )
    parser.add_argument("--canaries", type=int, default=400, help="for each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--between-pods", action="store_true", help="the gate of a stock engine instead"
    )
    parser.add_argument(
        "--between-revisions", action="store_true", help="the comparison with the serving revision"
    )
    given = parser.parse_args()
    makers: dict[str, Callable[[np.random.Generator, int], Load]]
    makers = {it.__name__: it for it in (loads.steady, loads.bursty, loads.drifting, loads.tenants)}
    if given.trace:
        makers["trace"] = partial(loads.traced, path=given.trace)
    elif "trace" in (given.load or ()):
        parser.error("--load trace needs --trace")
    if given.canaries < 1 or given.seed < 0:
        parser.error("--canaries must be positive, and --seed must not be negative")
    try:
        tapes = [
            makers[name](_random(given.seed, name), _TAPE_DAYS) for name in given.load or makers
        ]
    except UnreadableData as error:
        parser.error(f"{given.trace}: {error}")

    if given.between_pods or given.between_revisions:
        other = between_pods if given.between_pods else between_revisions
        rngs = ((load, _random(given.seed, load.name, "pods")) for load in tapes)
        lines = (it for load, rng in rngs for it in other.rows(load, given.canaries, rng))
        _print_table(other.HEADS, lines)
        return
    plain = ["Threshold promotes", "Threshold disables"]
    _print_table(
        [
            "Load",
            "Candidate",
            "True gain",
            "Promoted",
            "Disabled",
            "Gain proven",
            "Minutes",
            *plain,
            "Estimate",
            "90% interval covers",
        ],
        (
            canary_row(case, load, given.canaries, given.seed)
            for load in tapes
            for case in cases(load)
        ),
    )
    _print_table(
        ["Load", "At +20%", "At 0%", "At -5%", "Hours to catch a fall to -20%", "Time at K=0"],
        (holdback_row(load, given.canaries, given.seed) for load in tapes),
    )


if __name__ == "__main__":
    main()

"""The adaptive policy beside every fixed depth, by concurrency and traffic, and what it costs.

    python -m hack.benchmarks.depth [--parts copy chat drifting idle] [--plot docs/depth.svg]

Each policy has an engine of its own on one model. They get the same requests and take turns round
by round, so whatever disturbs the machine disturbs them alike. Results gather in --out, so the
parts can be run one at a time. Run it on an otherwise idle machine.

It leaves out HTTP. The proposer is n-grams up to K=5, prompts start in the prefix cache, and
replies have up to 96 tokens. Copy-heavy traffic edits text and code greedily, chat samples at 0.7,
and drifting traffic alternates between the two. `adaptive` starts each kind of traffic with a short
profile and nothing learnt. Intervals resample twelve slices of a point.
"""

import argparse
import itertools
import json
import random
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hack.support.hub import fetch
from hack.support.measuring import profile_now
from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.figures import COLOURS, FAINT, INK, styled, svg_of
from specrelease_pod.depth.adaptive import Adaptive
from specrelease_pod.depth.policies import BatchSchedule, Fixed
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine.drafts import RoundDrafts
from specrelease_runtime.engine.request import Request, Sampling
from specrelease_runtime.engine.settings import Settings
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import load_target
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.proposers.ngram import NgramProposer
from specrelease_runtime.server.text import Text

DEEPEST = 5
FIXED = [f"K={depth}" for depth in range(DEEPEST + 1)]
SCHEDULE = ((2, 5), (8, 2), (16, 1))
TRAFFIC = {"copy": "Copy-heavy", "chat": "Chat", "drifting": "Drifting"}
# Tokens for each policy at each concurrency, chosen to take about as long as one another.
TOKENS = {1: 500, 2: 800, 4: 1200, 8: 1600, 16: 2000, 32: 2600}
SLICES = 12
LOOK_SECONDS = 0.1  # How often a server's triggers read the signals.
IDS = itertools.count()


class Stopwatch:
    """Adds up the time spent in the controller's own methods."""

    seconds = 0.0
    clock = time.perf_counter

    @classmethod
    def watch(cls, owner, *names):
        for name in names:
            setattr(owner, name, cls._timed(getattr(owner, name)))

    @classmethod
    def _timed(cls, method):
        def timed(*arguments, **options):
            start = cls.clock()
            result = method(*arguments, **options)
            cls.seconds += cls.clock() - start
            return result

        return timed


@dataclass
class Arm:
    """One engine under a closed loop."""

    engine: Engine
    requests: object
    tokens: list = field(default_factory=lambda: [0])
    seconds: list = field(default_factory=lambda: [0.0])
    controller_seconds: float = 0.0
    drafts: int = 0
    looks: int = 0

    def step(self, concurrency):
        for request in itertools.islice(self.requests, concurrency - len(self.engine.scheduler)):
            self.engine.add(replace(request, id=next(IDS)))
        Stopwatch.seconds, start = 0.0, Stopwatch.clock()
        round_ = self.engine.step(PermitMode.ON)
        if self.seconds[-1] >= self.looks * LOOK_SECONDS:
            self.looks += 1
            self.engine.signals()
        self.seconds.append(self.seconds[-1] + Stopwatch.clock() - start)
        if round_.failure:
            raise SystemExit(f"a round failed with {round_.failure}")
        self.tokens.append(self.tokens[-1] + round_.tokens)
        self.controller_seconds += Stopwatch.seconds
        self.drafts += round_.drafts

    def finish(self, tokens):
        self.engine.cancel_all()
        marks = np.interp(np.linspace(0, tokens, SLICES + 1), self.tokens, self.seconds)
        return {
            "slices": np.diff(marks).tolist(),
            "controller": self.controller_seconds / self.seconds[-1],
            "draftsPerToken": self.drafts / self.tokens[-1],
        }


def read_prompts(text):
    def of(*segments):
        chosen = (list(it.content) for it in BUILT_IN if it.segment in segments)
        rendered = (text.template.render(messages, {}) for messages in chosen)
        return [tuple(text.encode(it, add_special_tokens=False)) for it in rendered]

    return {"copy": of("copy", "code"), "chat": of("chat", "reasoning")}


def traffic(kind, concurrency, prompts, stop_tokens):
    """Drifting traffic changes between the other two each time the batch has been replaced."""
    chance = random.Random(f"{kind} {concurrency}")
    for number in itertools.count():
        phase = ("copy", "chat")[number // max(concurrency, 2) % 2] if kind == "drifting" else kind
        sampling = Sampling(seed=number, temperature=0.7 if phase == "chat" else 0.0)
        prompt = chance.choice(prompts[phase])
        yield Request(0, prompt, chance.randint(32, 96), sampling, stop_tokens)


def warm(target, prompts):
    """Put the prompts in the prefix cache, so that no policy reads them for the others."""
    engine = Engine(target, Fixed(0))
    for prompt in itertools.chain(*prompts.values()):
        engine.add(Request(next(IDS), prompt, 1))
    while len(engine.scheduler):
        engine.step(PermitMode.OFF)


def race(engines, requests, concurrency, tokens):
    arms = {name: Arm(engine, requests()) for name, engine in engines.items()}
    chance = random.Random(0)
    while True:
        arm = min(arms.values(), key=lambda it: (it.tokens[-1], chance.random()))
        if arm.tokens[-1] >= tokens:
            return {name: it.finish(tokens) for name, it in arms.items()}
        arm.step(concurrency)


def engine_of(target, policy, proposer):
    engine = Engine(target, policy)
    if policy.needs_profile:
        policy.seed(profile_now(target, proposer))
    engine.use_proposer(proposer)
    Stopwatch.watch(policy, "choose", "observe")
    Stopwatch.watch(engine.scheduler, "demand")
    Stopwatch.watch(engine.scheduler.watch, "record")
    Stopwatch.watch(engine, "_refresh", "signals")
    # The wall clock runs through the turns of the others, so go by its own rounds alone.
    engine.scheduler.watch.is_due = lambda now: False
    return engine


def measure(arguments, results):
    folder = fetch(arguments.target)
    text = Text(folder)
    settings = Settings(text.vocabulary, DEEPEST, max_batch=32, max_context=1024, kv_tokens=32768)
    target, prompts = load_target(folder, settings), read_prompts(text)
    # Or the first policy to use a page would pay for making it resident.
    target.kv.pages.keys.zero_(), target.kv.pages.values.zero_()
    Stopwatch.watch(RoundDrafts, "__init__", "score")
    for part in arguments.parts:
        if part == "idle":
            draft = DraftProposer.load(fetch(arguments.draft), target)
            arms = {
                "none": (Fixed(0), None),
                "n-gram, K=0": (Fixed(0), NgramProposer()),
                "draft, K=0": (Fixed(0), draft),
                "draft, adaptive": (Adaptive(DEEPEST), draft),
            }
        else:
            policies = dict(zip(FIXED, map(Fixed, range(DEEPEST + 1)), strict=True))
            policies |= {"schedule": BatchSchedule(SCHEDULE), "adaptive": Adaptive(DEEPEST)}
            arms = {name: (policy, NgramProposer()) for name, policy in policies.items()}
        engines = {name: engine_of(target, *arm) for name, arm in arms.items()}
        results[part] = {}
        for concurrency in (1, 8) if part == "idle" else arguments.concurrency:
            warm(target, prompts)
            shape = "chat" if part == "idle" else part, concurrency, prompts, text.stop_tokens
            tokens = int(TOKENS[concurrency] * arguments.scale * (2 if part == "idle" else 1))
            point = race(engines, lambda shape=shape: traffic(*shape), concurrency, tokens)
            results[part][str(concurrency)] = point
            arguments.out.write_text(json.dumps(results))
            print(f"measured {part} at {concurrency}", flush=True)


def ratio(points, ours, others):
    """Our speed over the best of the others, as a geometric mean over the points.

    The 95% interval resamples each point's slices, the same ones for every policy.
    """
    chance, logs = np.random.default_rng(0), 0.0
    for point in points:
        picks = np.vstack([np.arange(SLICES), chance.integers(SLICES, size=(4000, SLICES))])
        slices = np.array([point[name]["slices"] for name in (ours, *others)])
        seconds = slices[:, picks].sum(axis=2)
        logs += np.log(seconds[1:] / seconds[0]) / len(points)
    ratios = np.exp(logs.min(axis=0))
    return ratios[0], *np.percentile(ratios[1:], (2.5, 97.5))


def shown(points, ours, others):
    return "{:.3f} ({:.3f} to {:.3f})".format(*ratio(points, ours, others))


def best_fixed(point):
    return min(FIXED, key=lambda name: sum(point[name]["slices"]))


def table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    print("", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n")


def report(results):
    parts = [part for part in TRAFFIC if part in results]
    if points := [point for part in parts for point in results[part].values()]:
        rows = {}
        for part in parts:
            for concurrency, point in results[part].items():
                cell = f"{shown([point], 'adaptive', FIXED)}, {best_fixed(point)}"
                rows.setdefault(concurrency, [concurrency]).append(cell)
        table(["Concurrency", *map(TRAFFIC.get, parts)], rows.values())
        mix = [(name, shown(points, "adaptive", [name])) for name in (*FIXED, "schedule")]
        table(["Whole mix", "`adaptive` over it"], mix)
        shares = [point["adaptive"]["controller"] for point in points]
        print(f"\nThe controller's share: {np.mean(shares):.2%}, and at most {max(shares):.2%}")
    if idle := results.get("idle"):
        names = list(next(iter(idle.values())))[1:]
        rows = [[name, *(shown([it], name, ["none"]) for it in idle.values())] for name in names]
        table(["Over no proposer", *(f"Concurrency {it}" for it in idle)], rows)


def plot(results):
    parts = [part for part in TRAFFIC if part in results]
    with styled(3.1 * len(parts) + 0.6, 3.4) as figure:
        for axes, part in zip(figure.subplots(1, len(parts), squeeze=False)[0], parts, strict=True):
            sizes, points = list(map(int, results[part])), results[part].values()
            axes.axhline(1, color=FAINT, linewidth=1, label="K=0")
            for name, colour in zip((*FIXED[1:], "adaptive"), (*COLOURS[:5], INK), strict=True):
                mean, low, high = zip(*(ratio([it], name, ["K=0"]) for it in points), strict=True)
                ours = name == "adaptive"
                axes.plot(sizes, mean, color=colour, linewidth=2.2 if ours else 1, label=name)
                if ours:
                    axes.fill_between(sizes, low, high, color=colour, alpha=0.12, linewidth=0)
            axes.set_xscale("log", base=2)
            axes.set_xticks(sizes, map(str, sizes))
            axes.set(title=TRAFFIC[part], xlabel="Concurrency")
        figure.axes[0].set_ylabel("Tokens a second, over K=0")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7)
        return svg_of(figure)


def main():
    parts = [*TRAFFIC, "idle"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--concurrency", nargs="+", type=int, choices=TOKENS, default=list(TOKENS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each run's length")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with SPECRELEASE_THREADS=1"
    )
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("build/depth.json"))
    parser.add_argument("--plot", type=Path, help="write the plot here, as SVG")
    arguments = parser.parse_args()

    if arguments.cpu_time:
        Stopwatch.clock = time.process_time
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    if arguments.parts:
        measure(arguments, results)
    report(results)
    if arguments.plot:
        arguments.plot.write_text(plot(results), encoding="utf-8")


if __name__ == "__main__":
    main()

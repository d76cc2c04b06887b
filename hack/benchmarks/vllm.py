"""What the shim and the agent cost on real vLLM, and how soon a rollback takes hold there.

    python -m hack.benchmarks.vllm [--rounds 10] [--switches 200] [--trials 10]

Engines take turns in a shuffled order, so each ratio is of neighbours in time. 0 skips a part.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import aiohttp

from hack.benchmarks.rollback import NAME, time_rollbacks, timed
from hack.support import ROOT, vllm
from hack.support.kubectl import Kubectl, wait_for
from hack.support.vllm_agent import client_of, live_pod, stream
from specrelease_api.control import Mode
from specrelease_api.engines import DRIVERS
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE
from specrelease_sandbox.cluster import Sandbox

CLIENTS, TOKENS = 2, 64
DRIVER, NGRAM = DRIVERS["vllm"], vllm.example_bundle()
DRAFT = vllm.example_bundle(proposer={"method": "draft", "model": NGRAM.target.model})
RATIOS = {
    "With agent and shim, against bare vLLM at the same K": ("shim on", "bare"),
    "K=0 under the shim, against no speculation: n-grams": ("shim off", "plain"),
    "K=0 under the shim, against no speculation: a draft model": ("draft off", "plain"),
    "The same, as the gate reads it, without the proposer's time": ("draft off, net", "plain"),
    "The same, at PROPOSER_QUIESCED": ("draft quiet", "plain"),
    "Speculation on these prompts, against no speculation": ("shim on", "plain"),
}


async def ask_all(client, on_event=None):
    others = (stream(client, text, TOKENS) for text in range(1, CLIENTS))
    return await asyncio.gather(stream(client, 0, TOKENS, on_event), *others)


async def compare(sides, rounds, records):
    """Each side is a client, and what to do before its turn. `records` are the draft model's."""
    seconds = defaultdict(list)
    for _ in range(rounds + 1):
        for name in random.sample(sorted(sides), len(sides)):
            client, prepare = sides[name]
            prepare()
            records.clear()
            began = time.perf_counter()
            await ask_all(client)
            seconds[name].append(time.perf_counter() - began)
            seconds[f"{name}, net"].append(seconds[name][-1] - sum(it.overhead for it in records))
    for title, (ours, theirs) in RATIOS.items():
        # The first round warms each engine up.
        ratios = [b / a for a, b in zip(seconds[ours][1:], seconds[theirs][1:], strict=True)]
        print(f"{title}: {statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"A step at K=0: {1000 * statistics.median(seconds['plain'][1:]) / TOKENS:.0f} ms")


async def switch_often(pod, wanted):
    def flip():
        """Only after the pod has done as it was told, and made a few tokens so."""
        nonlocal switches, goal
        if pod.report.rung is goal and next(events) % 3 == 0:
            switches, goal = switches + 1, next(goals)
            pod.direct(goal, mode=Mode.ON)

    goals = itertools.cycle([Rung.ENABLED, Rung.TARGET_ONLY, Rung.ENABLED, Rung.UNLOADED])
    events, switches, goal = itertools.count(), 0, Rung.TARGET_ONLY
    pod.direct(goal)
    plain, drafted = await ask_all(pod.client), await pod.drafted()
    streams = lost = changed = 0
    while switches < wanted:
        streams += CLIENTS
        try:
            texts = await ask_all(pod.client, flip)
            changed += sum(a != b for a, b in zip(texts, plain, strict=True))
        except (AssertionError, aiohttp.ClientError):
            lost += 1
    drafted = await pod.drafted() - drafted
    print(
        f"{switches} switches, {drafted} drafts: {streams} streams, {lost} lost, {changed} changed"
    )


async def measure_engines(folder, rounds, switches):
    async with contextlib.AsyncExitStack() as stack:

        def start(name, bundle, added, shim=None):
            serving = vllm.serving(bundle, added, vllm.environment(shim), folder / f"{name}.log")
            return stack.enter_context(serving)

        def start_shimmed(name, bundle):
            url = start(name, bundle, DRIVER.shim_arguments(bundle), folder / name)
            return live_pod(bundle, url, folder / name)

        # Starting an engine holds up this loop, so the agents come last.
        starting = [start_shimmed("ngram", NGRAM)]
        if rounds:
            urls = start("plain", NGRAM, []), start("bare", NGRAM, DRIVER.proposer_arguments(NGRAM))
            plain, bare = [await stack.enter_async_context(client_of(url)) for url in urls]
            starting.append(start_shimmed("draft", DRAFT))
        pods = [await stack.enter_async_context(it) for it in starting]
        if rounds:
            ngram, draft = pods
            sides = {
                "plain": (plain, lambda: None),
                "bare": (bare, lambda: None),
                "shim on": (ngram.client, lambda: ngram.direct(mode=Mode.ON)),
                "shim off": (ngram.client, lambda: ngram.direct(Rung.TARGET_ONLY)),
                "draft off": (draft.client, lambda: draft.direct(Rung.TARGET_ONLY)),
                "draft quiet": (draft.client, lambda: draft.direct(Rung.PROPOSER_QUIESCED)),
            }
            await compare(sides, rounds, draft.rounds)
        if switches:
            await switch_often(pods[0], switches)


def measure_rollbacks(sandbox, trials):
    kubectl, release = Kubectl(sandbox.env()), vllm.example()
    release["spec"]["canary"]["holdbackPercent"] = 0
    kubectl("apply", "-f", "-", stdin=json.dumps(release))
    attempt = kubectl.follow(NAME, lambda it: it.stage, seconds=900).attempt
    kubectl("annotate", "specrel", NAME, f"{PROMOTE}={attempt}")
    bare, last, confirmed = time_rollbacks(kubectl, sandbox.url(NAME), trials)
    print(
        f"Annotation to the last speculative step: {1000 * last:.0f} ms; to every pod's word for "
        f"it: {1000 * confirmed:.0f} ms; a bare kubectl annotate: {1000 * bare:.0f} ms"
    )

    def has_new_pod():
        pods = [it for it in kubectl.parts("pods", NAME) if it["metadata"]["name"] != old]
        states = [it for pod in pods for it in pod["status"].get("containerStatuses", [])]
        return states and all(it["ready"] for it in states)

    old = kubectl.parts("pods", NAME)[0]["metadata"]["name"]
    kubectl("delete", "pod", old, "--wait=false")
    print(
        f"A restart, until the new pod is ready: {timed(lambda: wait_for('it', has_new_pod)):.0f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--rounds", 10), ("--switches", 200), ("--trials", 10)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.rounds or options.switches:
            asyncio.run(measure_engines(Path(folder), options.rounds, options.switches))
        if options.trials:
            sandbox = Sandbox(Path(folder, "sandbox"))
            sandbox.up(ROOT / "charts/specrelease", detach=False)
            try:
                measure_rollbacks(sandbox, options.trials)
            finally:
                sandbox.down()


if __name__ == "__main__":
    main()

"""Breaks things in a sandbox while a release rolls out and back, and checks what must hold."""

import argparse
import json
import os
import pickle
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from hack.support import ROOT
from hack.support.tiny import write_checkpoint
from specrelease_sandbox.cluster import Sandbox
from tests.chaos.checks import CHECKS, NEEDED
from tests.chaos.run import Run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, nargs="*", default=[1], help="one run for each")
    parser.add_argument("--faults", type=int, default=40, help="in each run")
    parser.add_argument("--gap", type=float, default=1, help="mean seconds between faults")
    parser.add_argument("--out", type=Path, help="keeps logs and results, and adds up all in it")
    options = parser.parse_args()
    out = options.out or Path(tempfile.mkdtemp(prefix="specrelease-chaos-"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the record is kept.
    os.environ["SPECRELEASE_THREADS"] = "1"
    for seed in options.seed:
        result = judge(play(out.resolve() / f"seed-{seed}", seed, options.faults, options.gap))
        (out / f"seed-{seed}.json").write_text(json.dumps(result, indent=2))
    results = {path.stem: json.loads(path.read_text()) for path in sorted(out.glob("seed-*.json"))}
    print(f"\n{len(results)} runs; their logs are in {out}")
    for part in ("faults", "faults during", "edits", "evidence"):
        counts = sum((Counter(result[part]) for result in results.values()), Counter())
        print(f"\n{part}" + (f": {counts.total()}" if part == "faults" else ""))
        print(*(f"{count:7}  {what}" for what, count in counts.most_common()), sep="\n")
    violations = [f"{run}: {it}" for run, result in results.items() for it in result["violations"]]
    seen = {what for result in results.values() for what, n in result["evidence"].items() if n}
    violations += [f"too short to judge: there were no {it}" for it in NEEDED if it not in seen]
    print(f"\nviolations: {len(violations)}", *violations, sep="\n")
    return bool(violations)


def play(home, seed, faults, gap):
    began = time.monotonic()

    def say(text):
        print(f"seed {seed} {time.monotonic() - began:6.1f} s  {text}", flush=True)

    model = write_checkpoint(home / "model", max_position_embeddings=1024)
    sandbox = Sandbox(home)
    sandbox.up(ROOT / "charts/specrelease", detach=False, progress=say)
    run = Run(sandbox, seed, say)
    try:
        run.play(model, faults, gap)
    finally:
        (home / "record.pickle").write_bytes(pickle.dumps(run.record))
        sandbox.down()
    return run.record


def judge(record):
    seen = Counter()
    return {
        "violations": [f"{it.__name__}: {why}" for it in CHECKS for why in it(record, seen)],
        "faults": Counter(fault.kind for fault in record.faults),
        "faults during": Counter(fault.during for fault in record.faults),
        "edits": Counter(record.edits),
        "evidence": seen,
    }


if __name__ == "__main__":
    sys.exit(main())

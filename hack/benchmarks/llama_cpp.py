"""llama.cpp with a real model in the sandbox, promoted or disabled on its own measurements."""

import argparse
import tempfile
import time
from pathlib import Path

import yaml

from hack.support import ROOT
from hack.support.kubectl import Kubectl, is_stuck
from hack.support.streams import Streams
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, ROLLBACK
from specrelease_api.status import Phase
from specrelease_sandbox.cluster import Sandbox

TEXTS = (
    "The night shift found that the east pump had stopped at a quarter past two. They closed the "
    "inlet valve, drained the filter housing, and replaced a cracked seal before the morning.",
    "The ferry leaves the north pier at seven, calls at both islands, and returns by dusk. In "
    "rough weather the second stop is dropped, and tickets stay valid for the next day.",
)
COPYING = [{"prompt": f"{text}\n" * 2, "max_tokens": 32, "temperature": 0} for text in TEXTS]


def run(sandbox, proposer):
    kubectl = Kubectl(sandbox.env())
    release = yaml.safe_load((ROOT / "examples/llama-cpp.yaml").read_text())
    bundle = release["spec"]["bundle"]
    if proposer == "draft":  # As slow as its target, so it can only lose.
        model = {"model": bundle["target"]["model"], "minConfidence": 0, "maxDepth": 4}
        bundle["proposer"] = {"method": "draft", "args": ["--spec-draft-threads", "1"]} | model
    kubectl("apply", "-f", "-", stdin=yaml.safe_dump(release))
    kubectl.follow("chat", lambda status: status.stage)
    with Streams(sandbox.url("chat"), COPYING, clients=1) as streams:
        began = time.time()
        status = kubectl.follow("chat", lambda it: it.phase is not Phase.CANARY or is_stuck(it))
        stage = status.progress.stages[-1]
        print(f"{status.phase} after {time.time() - began:.0f} s: {stage.message}")
        print(f"{stage.look.pairs} pairs, goodput {stage.look.gain}, exposure {stage.exposure}%")
        if not status.latches:
            if status.phase is Phase.CANARY:  # Inconclusive, but a rollback is still to be timed.
                kubectl("annotate", "specrel", "chat", f"{PROMOTE}={status.attempt}")
                kubectl.follow("chat", lambda it: it.holds("Promoted"))
            kubectl.follow("chat", lambda it: it.stable.pods == 1 and not it.holds("Reconciling"))
            began = time.time()
            kubectl("annotate", "specrel", "chat", f"{ROLLBACK}=true")
        kubectl.follow("chat", lambda status: status.state is Rung.UNLOADED)
    for event in kubectl.disable_events("chat", status.release_id):
        print(f"{event.reason_code}: {event.state_after} at {event.time.timestamp() - began:.1f} s")
    print(
        f"{len(streams.ended)} streams were whole, and {len(streams.failures)} failed", flush=True
    )
    return streams.failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--proposer", choices=["ngram", "draft"], action="append")
    for proposer in parser.parse_args().proposer or ["ngram", "draft"]:
        with tempfile.TemporaryDirectory() as home:
            sandbox = Sandbox(Path(home))
            sandbox.up(ROOT / "charts/specrelease", detach=False)
            try:
                if failures := run(sandbox, proposer):
                    raise SystemExit("\n".join(failures))
            finally:
                sandbox.down()

"""A release with a trained EAGLE-3 head in the sandbox: promoted, then rolled back to UNLOADED.

The gate is that of examples/cpu.yaml. The head is trained on the very replies that the clients ask
for, so this shows the release's path, and its gain is no guide to real traffic.
"""

import sys
import tempfile
from pathlib import Path

import yaml

from hack.support import ROOT
from hack.support.heads import trained_head
from hack.support.hub import fetch
from hack.support.kubectl import Kubectl, is_stuck
from hack.support.streams import Streams
from specrelease_api.ladder import LADDER, Rung
from specrelease_api.names import ROLLBACK
from specrelease_api.status import Phase
from specrelease_evidence.built_in import BUILT_IN
from specrelease_runtime.server.text import Text
from specrelease_sandbox.cluster import Sandbox

CAVEAT = (
    "The head has learnt by heart 7 of the 8 replies that the clients ask for. "
    "Its gain says nothing of a head on real traffic."
)


def run(sandbox, release, bodies):
    """What went wrong."""
    kubectl = Kubectl(sandbox.env())
    kubectl("apply", "-f", "-", stdin=yaml.safe_dump(release))
    kubectl.follow("chat", lambda status: status.stage, seconds=600)
    with Streams(sandbox.url("chat"), bodies) as streams:
        status = kubectl.follow(
            "chat", lambda it: it.phase is not Phase.CANARY or is_stuck(it), seconds=1800
        )
        for stage in status.progress.stages:
            print(f"{stage.name}: {stage.message}", flush=True)
        if not status.holds("Promoted"):
            return [f"it was not promoted: {status.message}"]
        kubectl.follow("chat", lambda status: status.state is Rung.ENABLED)
        kubectl("annotate", "specrel", "chat", f"{ROLLBACK}=UNLOADED")
        kubectl.follow("chat", lambda status: status.state is Rung.UNLOADED)
    events = kubectl.disable_events("chat", status.release_id)
    print(*(f"{event.reason_code}: {event.state_after}" for event in events), sep="\n")
    print(f"{len(streams.ended)} streams were whole, and {len(streams.failures)} failed")
    whole = [event.state_after for event in events][-4:] == list(LADDER[1:5])
    return streams.failures + ["a state has no event"] * (not whole)


def main():
    release = yaml.safe_load((ROOT / "examples/cpu.yaml").read_text())
    bundle = release["spec"]["bundle"]
    target = bundle["target"]["model"]
    template = Text(fetch(target)).template
    prompts = sorted((template.render(it.content, {}) for it in BUILT_IN), key=len)[:8]
    head = trained_head(target, prompts)
    bundle["proposer"] = {"method": "eagle3", "model": str(head), "maxDepth": 4}
    bodies = [{"prompt": it, "max_tokens": 48, "temperature": 0} for it in prompts]
    print(CAVEAT, flush=True)
    with tempfile.TemporaryDirectory() as home:
        sandbox = Sandbox(Path(home))
        sandbox.up(ROOT / "charts/specrelease", detach=False)
        try:
            sys.exit("\n".join(run(sandbox, release, bodies)) or None)
        finally:
            sandbox.down()


if __name__ == "__main__":
    main()

"""Times a change of leader: from the signal until the new one has answered an annotation."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from hack.support import ROOT
from hack.support.kubectl import wait_for
from specrelease_api.names import API_VERSION, ROLLBACK
from specrelease_sandbox.cluster import Sandbox
from tests.chaos.probes import LEASE, OURS, SYSTEM, Probes, is_serving

PODS = f"/api/v1/namespaces/{SYSTEM}/pods"
_POLL_SECONDS = 0.02
_PROMISED_SECONDS = {"clean stop": 2, "kill": 15}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "no replica took over"
        time.sleep(_POLL_SECONDS)


def measure(probes, stop):
    def is_standing_by():
        pods = probes.call("GET", PODS)["items"]
        return [is_serving(pod) for pod in pods] == [True, True] and probes.leader()

    leader, lease = wait_for("two replicas", is_standing_by), probes.call("GET", LEASE)
    until(lambda: probes.call("GET", LEASE) != lease)  # Just after a renewal is the worst moment.
    began = time.monotonic()
    stop(leader)
    until(lambda: probes.holder() not in (lease["spec"]["holderIdentity"], ""))
    taken = time.monotonic() - began
    probes.patch({"metadata": {"annotations": {ROLLBACK: "true"}}})
    until(lambda: ROLLBACK not in probes.stored()["metadata"]["annotations"])
    return taken, time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.takeover", description=__doc__)
    parser.add_argument("--times", type=int, default=3)
    times = parser.parse_args().times
    with tempfile.TemporaryDirectory() as home:
        sandbox = Sandbox(Path(home))
        sandbox.up(ROOT / "charts/specrelease", detach=False)
        try:
            compare(Probes(sandbox, "idle"), times)
        finally:
            sandbox.down()


def compare(probes, times):
    bundle = {"target": {"model": "/nowhere"}, "proposer": {"method": "ngram"}}
    release = {"apiVersion": API_VERSION, "kind": "SpeculativeRelease", "spec": {"bundle": bundle}}
    probes.call("POST", f"{OURS}/speculativereleases", release | {"metadata": {"name": "idle"}})
    stops = {
        "clean stop": lambda leader: probes.call("DELETE", f"{PODS}/{leader}"),
        "kill": lambda leader: probes.faults.kill(f"{SYSTEM}/{leader}"),
    }
    for name, stop in stops.items():
        samples = zip(*(measure(probes, stop) for _ in range(times)), strict=True)
        for what, seconds in zip(("Lease taken", "annotation answered"), samples, strict=True):
            middle = statistics.median(seconds)
            print(
                f"{name}: {what} in {middle:.2f} s (median of {times}), at most {max(seconds):.2f}"
            )
            if max(seconds) > _PROMISED_SECONDS[name]:
                raise SystemExit(f"that is more than {_PROMISED_SECONDS[name]} s")


if __name__ == "__main__":
    main()

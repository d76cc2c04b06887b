"""How soon a rollback takes hold, alone and among many releases, and what the operator costs.

    python -m hack.benchmarks.rollback [--releases 100 2000]

One real release of two pods streams to two clients while it is rolled back. The others are promoted
releases of one stand-in pod each. Every figure is from one run in one sandbox. Rollbacks' times are
medians, and the whole cluster is stopped once at each size.

At each size the last 50 releases are applied and promoted, and the rest are restored from a backup,
which is quicker. The CPU to add one is the leader's over those 50, until nothing more is written.
It is given whole, and net of what the leader would have spent at rest in that time.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import requests

from hack.benchmarks.fleet import RESTRICTED, Fleet, create, release, writes
from hack.support import ROOT
from hack.support.kubectl import Kubectl, wait_for
from hack.support.traffic import Traffic
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, RETRY, ROLLBACK
from specrelease_sandbox.cluster import Sandbox

MODEL, NAME = "HuggingFaceTB/SmolLM2-135M-Instruct", "chat"
ADDED = 50
ONE_THREAD = {"name": "SPECRELEASE_THREADS", "value": "1"}


def timed(action):
    started = time.time()
    action()
    return time.time() - started


def event_since(kubectl, status, time_):
    events = kubectl.disable_events(NAME, status.release_id)
    return next((event for event in events if event.time.timestamp() > time_), None)


def time_rollbacks(kubectl, url, trials):
    """From before kubectl starts: until it ends, until any pod's last speculative round, and until
    the operator has every pod's word for that."""
    traffic, times = Traffic(url, NAME), []
    traffic.start_clients(2)
    for trial in range(trials):
        status = kubectl.follow(NAME, lambda it: it.state is Rung.ENABLED and it.holds("Promoted"))
        time.sleep(1)  # For the retry's own work to end.
        note = ("annotate", "--overwrite", "specrel", NAME, f"note={trial}")
        bare = timed(lambda note=note: kubectl(*note))
        time.sleep(0.5)
        started = time.time()
        kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=target-only")
        time.sleep(1)  # Polling would take a core from what is being timed.
        kubectl.follow(NAME, lambda it: it.state is Rung.TARGET_ONLY)
        event = wait_for("its DisableEvent", partial(event_since, kubectl, status, started))
        ends = event.last_speculative_round_time, event.time
        times.append((bare, *(end.timestamp() - started for end in ends)))
        kubectl("annotate", "specrel", NAME, f"{RETRY}={status.attempt}")
    traffic.finish()
    assert not any(stream.error for stream in traffic.streams)
    assert all(last > -1 for _, last, _ in times), "it was not speculating when it was stopped"
    return [statistics.median(column) for column in zip(*times, strict=True)]


def steer_all(sandbox, verb):
    command = [Path(sys.executable).with_name("specrelease"), verb, "-A"]
    subprocess.run(command, env=os.environ | sandbox.env(), check=True, capture_output=True)


def time_stop(sandbox, fleet):
    """Of the whole cluster, from before the command starts: until the last stand-in pod has been
    lowered, until the command has read every release's confirmation, and until the last write."""
    fleet.await_pods(fleet.size)
    started = time.time()
    confirmed = timed(partial(steer_all, sandbox, "stop"))
    fleet.await_pods(0)
    return fleet.speculating()[1] - started, confirmed, fleet.await_quiet() - started


def round_seconds(url):
    text = requests.get(f"{url}/metrics", timeout=10).text
    total, count = (
        float(re.search(rf"^specrelease_round_duration_seconds_{part} (\S+)", text, re.M)[1])
        for part in ("sum", "count")
    )
    return total / count


def time_undo(kubectl):
    """The same two pods as a plain Deployment, whose one way to stop speculating is a restart."""

    def deployment(*flags):
        serve = ["specrelease", "serve", "--target", MODEL, "--host", "0.0.0.0", *flags]
        container = {
            "name": "server",
            "image": "runtime",
            "command": serve,
            "env": [ONE_THREAD],
            "securityContext": RESTRICTED,
            "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1},
        }
        labels = {"app": "plain"}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
        spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
        head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "plain"}}
        return json.dumps(head | {"spec": spec})

    def finish():
        kubectl("rollout", "status", "deployment/plain")

    for flags in (("--proposer", "none"), ("--proposer", "ngram", "--depth", "5")):
        kubectl("apply", "-f", "-", stdin=deployment(*flags))
        finish()
    seconds = timed(lambda: (kubectl("rollout", "undo", "deployment/plain"), finish()))
    kubectl("delete", "deployment", "plain", "--cascade=foreground")
    return seconds


class Operator:
    """The leader's process, as the host sees it among the sandbox's descendants."""

    def __init__(self):
        family = [Path("/proc/self").resolve()]
        for process in family:
            for children in process.glob("task/*/children"):
                family += [Path("/proc", it) for it in children.read_text().split()]
        found = [
            it for it in family if b"-m\0specrelease_operator.main" in (it / "cmdline").read_bytes()
        ]
        self.process = max(found, key=self._cpu_seconds)

    @property
    def cpu_seconds(self):
        return self._cpu_seconds(self.process)

    @property
    def peak_mib(self):
        return int(re.search(r"VmHWM:\s+(\d+)", (self.process / "status").read_text())[1]) / 1024

    @staticmethod
    def _cpu_seconds(process):
        return sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:13])) / 100


def grow(fleet, operator, size, idle_seconds):
    """The CPU to add a release, whole and net, and then the CPU and the writes at rest."""
    added = min(ADDED, size - fleet.size)
    fleet.restore(size - fleet.size - added)
    fleet.await_quiet()
    started, before = time.time(), operator.cpu_seconds
    fleet.add(added)
    fleet.await_quiet()
    spent, seconds = operator.cpu_seconds - before, time.time() - started
    idle, written = at_rest(fleet.kubectl, operator, idle_seconds)
    return spent / added, (spent - idle * seconds) / added, idle, written


def at_rest(kubectl, operator, seconds):
    written, before = writes(kubectl), operator.cpu_seconds
    time.sleep(seconds)
    return (operator.cpu_seconds - before) / seconds, dict(writes(kubectl) - written)


def measure(sandbox, options):
    kubectl = Kubectl(sandbox.env())
    # Neither the holdback nor a trigger may take the pods to K=0 before the annotation does.
    quiet = {
        "canary": {"holdbackPercent": 0},
        "triggers": {"performance": {"maxGoodputLossPercent": 100}},
    }
    template = {"spec": {"containers": [{"name": "runtime", "env": [ONE_THREAD]}]}}
    create(kubectl, release(NAME, MODEL, replicas=2, template=template, **quiet))
    kubectl.follow(NAME, lambda it: it.release_id)
    kubectl("annotate", "specrel", NAME, f"{PROMOTE}=1")
    kubectl.follow(NAME, lambda it: it.holds("Promoted") and not it.holds("Reconciling"))
    url, operator = sandbox.url(NAME), Operator()
    print(f"kubectl rollout undo: {time_undo(kubectl):.1f} s")

    def report(count, idle, written):
        bare, last, confirmed = time_rollbacks(kubectl, url, options.trials)
        print(
            f"{count} releases\n"
            f"  a bare annotate {bare * 1e3:.0f} ms, to K=0 {last * 1e3:.0f} ms, "
            f"confirmed {confirmed * 1e3:.0f} ms, one round {round_seconds(url) * 1e3:.0f} ms\n"
            f"  at rest {idle:.1%} of a core, writes {written or 0}",
            flush=True,
        )

    report(1, *at_rest(kubectl, operator, options.idle_seconds / 3))
    print(f"  peak memory {operator.peak_mib:.0f} MiB", flush=True)
    fleet, sizes = Fleet(kubectl), sorted(set(options.releases))
    for count in sizes:
        whole, net, *rest = grow(fleet, operator, count - 1, options.idle_seconds)
        report(count, *rest)
        print(f"  CPU to add one {whole * 1e3:.0f} ms, net of rest {net * 1e3:.0f} ms", flush=True)
        print(f"  peak memory {operator.peak_mib:.0f} MiB", flush=True)
        lowered, confirmed, written = time_stop(sandbox, fleet)
        print(
            f"  stop -A: to the last pod {lowered:.2f} s, to every status {confirmed:.1f} s, "
            f"to the last write {written:.0f} s; peak memory {operator.peak_mib:.0f} MiB",
            flush=True,
        )
        if count != sizes[-1]:
            steer_all(sandbox, "start")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--releases", type=int, nargs="*", default=[100, 2000])
    parser.add_argument("--trials", type=int, default=9)
    parser.add_argument("--idle-seconds", type=float, default=30)
    options = parser.parse_args()
    if any(it < 3 for it in options.releases):
        parser.error("--releases takes sizes of 3 or more")
    os.environ.setdefault("GOGC", "300")  # The API server takes most of the run's time.
    with tempfile.TemporaryDirectory() as home:
        sandbox = Sandbox(Path(home))
        sandbox.up(ROOT / "charts/specrelease", detach=False)
        try:
            measure(sandbox, options)
        except BaseException:
            subprocess.run(["tail", "-n", "15", *sandbox.logs.glob("pods/[fs]*")])
            raise
        finally:
            sandbox.down()


if __name__ == "__main__":
    main()

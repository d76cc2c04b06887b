"""How soon a rollback takes hold, alone and among many releases, and what the operator costs.

    python -m hack.benchmarks.rollback [--releases 100 1000 2000]

One real release of two pods streams to two clients throughout. The others are promoted releases
of one stand-in pod each. Every figure is from one run in one sandbox, and is a median but for the
stop of the whole cluster, which is made once at each size.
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
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import requests

from hack.support import ROOT
from hack.support.kubectl import Kubectl, wait_for
from hack.support.traffic import Traffic
from specrelease_api.ladder import Rung
from specrelease_api.names import API_VERSION, PROMOTE, RETRY, ROLLBACK
from specrelease_sandbox.cluster import Sandbox

MODEL, NAME, FLEET = "HuggingFaceTB/SmolLM2-135M-Instruct", "chat", "fleet"
WAVE = 25
WRITES = re.compile(
    r'apiserver_request_total\{.*resource="(\w+)".*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)'
)
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
ONE_THREAD = {"name": "SPECRELEASE_THREADS", "value": "1"}


def release(name, model, **spec):
    bundle = {
        "target": {"model": model},
        "proposer": {"method": "ngram"},
        "controller": {"policy": "fixed_k"},
    }
    metadata = {"name": name}
    head = {"apiVersion": API_VERSION, "kind": "SpeculativeRelease", "metadata": metadata}
    return head | {"spec": {"bundle": bundle} | spec}


def create(kubectl, *documents):
    kubectl("create", "--validate=false", "-f", "-", stdin="\n".join(map(json.dumps, documents)))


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


def time_stop(sandbox, fleet, count):
    """Of the whole cluster, from before the command starts: until the last stand-in pod has been
    lowered, by its own clock, and until the command has read every release's confirmation."""

    def verb(*words):
        command = [Path(sys.executable).with_name("specrelease"), *words, "-A"]
        subprocess.run(command, env=os.environ | sandbox.env(), check=True, capture_output=True)

    def last_lowered(enabled):
        now, last = json.loads(fleet("logs", "node", "--tail=1"))
        return now == enabled and [last]

    wait_for("all to speculate", partial(last_lowered, count))
    started = time.time()
    confirmed = timed(partial(verb, "stop"))
    (last,) = wait_for("all to stop", partial(last_lowered, 0))
    verb("start")
    wait_for("all to speculate again", partial(last_lowered, count))
    return last - started, confirmed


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


def start_stand_ins(fleet):
    fleet("create", "namespace", FLEET)
    fleet("create", "serviceaccount", "node")
    admin = ("--clusterrole=cluster-admin", f"--serviceaccount={FLEET}:node")
    fleet("create", "clusterrolebinding", "stand-ins", *admin)
    container = {
        "name": "node",
        "image": "runtime",
        "command": ["python", str(Path(__file__).resolve().with_name("stand_in_node.py"))],
        "env": [{"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "securityContext": RESTRICTED,
    }
    spec = {"serviceAccountName": "node", "containers": [container]}
    create(fleet, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}, "spec": spec})


def fill(fleet, have, want):
    on_node = {
        "nodeSelector": {"kubernetes.io/hostname": "stand-ins"},
        "tolerations": [{"key": "stand-ins"}],
    }
    template = {"metadata": {"annotations": {"prometheus.io/scrape": "false"}}, "spec": on_node}
    waves = [range(first, min(first + WAVE, want)) for first in range(have, want, WAVE)]

    def settle(wave):
        def is_promoted():
            time.sleep(1)
            # By name: to answer a selector, the API server would read every release.
            listing = fleet.get("specrel", *(f"r{number}" for number in wave))["items"]
            waiting = (it for it in listing if it["status"].get("phase") == "Canary")
            if names := [it["metadata"]["name"] for it in waiting]:
                fleet("annotate", "--overwrite", "specrel", *names, f"{PROMOTE}=1")
            return all(it["status"].get("phase") == "Promoted" for it in listing) and all(
                it["status"].get("state") == "ENABLED" for it in listing
            )

        wait_for(f"releases {wave}", is_promoted)

    for before, wave in zip([None, *waves], waves, strict=False):
        create(fleet, *(release(f"r{number}", "/none", template=template) for number in wave))
        if before:
            settle(before)
    settle(waves[-1])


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


def writes(kubectl):
    """By anyone, since the API server does not count by client. Leases are renewed regardless."""
    counts = Counter()
    for resource, count in WRITES.findall(kubectl("get", "--raw", "/metrics")):
        counts[resource] += 0 if resource in ("leases", "serviceaccounts") else int(float(count))
    return counts


def measure(sandbox, options):
    kubectl = Kubectl(sandbox.env())
    fleet = replace(kubectl, namespace=FLEET)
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
    url, operator, have = sandbox.url(NAME), Operator(), 1
    stops = []
    start_stand_ins(fleet)
    print(f"kubectl rollout undo: {time_undo(kubectl):.1f} s")
    print(
        "releases  annotate  to K=0  confirmed   round  CPU to add  idle CPU  peak memory  writes"
    )
    for count in (1, *options.releases):
        before = operator.cpu_seconds
        if count > have:
            fill(fleet, have, count)
        time.sleep(10)
        each = (operator.cpu_seconds - before) / (count - have) if count > have else 0
        written, before = writes(kubectl), operator.cpu_seconds
        time.sleep(options.idle_seconds)
        idle = (operator.cpu_seconds - before) / options.idle_seconds
        written = dict(writes(kubectl) - written)
        seconds = (*time_rollbacks(kubectl, url, options.trials), round_seconds(url), each)
        times = "".join(f"{it * 1e3:7.0f} ms" for it in seconds)
        cost = f"{idle:10.1%}{operator.peak_mib:9.0f} MiB  {written or 0}"
        print(f"{count:8}{times}{cost}", flush=True)
        have = count
        if count > 1:
            stops.append((count, *time_stop(sandbox, fleet, count - 1)))
    print("releases  stop -A: to the last pod  to every confirmation")
    for count, lowered, confirmed in stops:
        print(f"{count:8}{lowered:24.2f} s{confirmed:21.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--releases", type=int, nargs="*", default=[100, 1000, 2000])
    parser.add_argument("--trials", type=int, default=9)
    parser.add_argument("--idle-seconds", type=float, default=30)
    options = parser.parse_args()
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

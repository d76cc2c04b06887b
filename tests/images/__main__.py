"""Builds the images, weighs them, and runs the operator's on an API server and the runtime's on a
small checkpoint. It needs no virtual machine. Arguments go to `buildah build`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from hack.support import ROOT
from hack.support.kubectl import Kubectl, wait_for
from hack.support.tiny import write_checkpoint
from specrelease_api import pod
from specrelease_api.compatibility import SealResult
from specrelease_sandbox.cluster import Sandbox
from tests.links import give_identity
from tests.node import images
from tests.runtime.pods import free_ports, sealed

SYSTEM = "specrelease-system"


@contextmanager
def running(container, env, volumes, *arguments):
    described = json.loads(subprocess.check_output(["buildah", "inspect", container]))
    command = ["buildah", "run", "--isolation=chroot"]
    command += [f"--env={name}={value}" for name, value in env.items()]
    command += [f"--volume={folder}:{path}" for path, folder in volumes.items()]
    command += [container, "--", *described["OCIv1"]["config"]["Cmd"], *arguments]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            yield lambda: process.poll() is None or sys.exit(f"{container} has exited")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def run_operator(work, container):
    """In place of the chart's own pods, with their account and their variables."""
    sandbox = Sandbox(work / "sandbox")
    sandbox.up(ROOT / "charts/specrelease", detach=False)
    kubectl = Kubectl(sandbox.env(), SYSTEM)
    kubectl("scale", "deployment/specrelease", "--replicas=0")
    (own,) = kubectl.get("deployment/specrelease")["spec"]["template"]["spec"]["containers"]
    server = kubectl("config", "view", "-o", "jsonpath={.clusters[0].cluster.server}")
    env = {it["name"]: it.get("value", "") for it in own["env"]} | {
        "SPECRELEASE_NAMESPACE": SYSTEM,
        "SPECRELEASE_POD": "image",
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": server.rpartition(":")[2],
    }
    (account := work / "account").mkdir()
    (account / "token").write_text(kubectl("create", "token", "specrelease"))
    (account / "ca.crt").write_text(kubectl.get("configmap/kube-root-ca.crt")["data"]["ca.crt"])
    mount = {"/run/secrets/kubernetes.io/serviceaccount": account}
    with running(container, env, mount) as is_alive:

        def leads():
            holder = kubectl.get("lease/specrelease")["spec"].get("holderIdentity", "")
            return is_alive() and holder.startswith("image")

        wait_for("the image to lead", leads)
        team = Kubectl(sandbox.env())
        team("apply", "-f", str(ROOT / "examples/cpu.yaml"))
        wait_for("a sealing Job", lambda: is_alive() and team.parts("jobs", "chat"))
    sandbox.down()
    print("The operator's image took the Lease and reconciled a release")


def run_runtime(work, container):
    model = write_checkpoint(work / "model")
    (state := work / "state").mkdir()
    (state / "bundle.json").write_text(json.dumps(sealed(model).to_json()))
    env = give_identity(state)
    subprocess.run(["chmod", "-R", "a+rwX", model, state], check=True)
    volumes = {model: model, Path(pod.SEAL_FILE).parent: state, pod.STATE_FOLDER: state}
    volumes[pod.IDENTITY_FOLDER] = state
    port, control_port = free_ports(2)
    where = ("--host=127.0.0.1", f"--port={port}", f"--control-port={control_port}")
    with running(container, env, volumes, *where) as is_alive:

        def answer():
            is_alive()
            try:
                body = {"prompt": "abcd", "max_tokens": 8, "ignore_eos": True}
                url = f"http://127.0.0.1:{port}/v1/completions"
                return requests.post(url, json=body, timeout=60).json().get("usage")
            except requests.ConnectionError:
                return None

        assert wait_for("an answer", answer)["completion_tokens"] == 8
    print("The runtime's image loaded a sealed bundle and answered a request")


def run_agent(work, container):
    """Its sealing Job, which imports most of what it has. Serving takes a real node."""
    model = write_checkpoint(work / "stock")
    (answer := work / "answer").touch()
    subprocess.run(["chmod", "-R", "a+rwX", model, answer], check=True)
    bundle = {"target": {"model": str(model)}, "proposer": {"method": "ngram"}}
    bundle["runtime"] = {"engine": "llama.cpp"}
    flags = [f"--env={pod.BUNDLE_VARIABLE}={json.dumps(bundle)}", f"--volume={model}:{model}"]
    flags += [f"--volume={answer}:{pod.TERMINATION_FILE}"]
    images.buildah("run", "--isolation=chroot", *flags, container, "--", *pod.SEAL_COMMAND)
    assert SealResult.model_validate_json(answer.read_text()).bundle
    print("The agent's image sealed a bundle")


if __name__ == "__main__":
    images.need("buildah")
    checks = {"operator": run_operator, "agent": run_agent, "runtime": run_runtime}
    with tempfile.TemporaryDirectory() as folder:
        for part, check in checks.items():
            image = images.ours(part, *sys.argv[1:])
            print(f"The {part}'s image has {(size := images.size_of(image))}")
            number, unit = size.split()
            assert part == "runtime" or (unit == "MB" and float(number) < 250)
            container = images.buildah("from", image)
            try:
                check(Path(folder), container)
            finally:
                images.buildah("rm", container)

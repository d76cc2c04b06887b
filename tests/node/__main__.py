"""Builds the images, and runs these tests on a virtual machine or on a cluster that you name.

Other arguments go to pytest.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hack.support import ROOT
from hack.support.kubectl import Kubectl, wait_for
from specrelease_sandbox import programs
from specrelease_sandbox.cluster import Sandbox
from specrelease_sandbox.home import BootPlan, Home
from tests.node import images, machine, registry
from tests.node.target import VARIABLE, Target

_STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"{time.monotonic() - _STARTED:5.0f} s  {text}", flush=True)


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("python -m tests.node", description=__doc__)
    add = parser.add_argument
    add("--keep", action="store_true", help="leave the machine up, for the next run to use")
    add("--context", help="a cluster of yours, in place of the machine")
    add("--registry", help="with --context: where the images go, such as host/team")
    add("--authfile", type=Path, help="a Docker config, to push with and for the pods to pull with")
    add("--tag", help="with --context: use the images that have this tag, and build none")
    given, rest = parser.parse_known_args()
    if not given.context and (given.context == "" or given.registry or given.authfile or given.tag):
        parser.error("name your cluster with --context: the current one is never assumed")
    if given.context and not given.registry:
        parser.error("--context needs --registry, which that cluster can pull from")
    return given, rest


def push_all(address: str, *flags: str) -> str:
    """Under a tag of their own, so that no node takes an earlier run's for them."""
    images.need("buildah")
    tag = time.strftime("test-%Y%m%d-%H%M%S")
    for part in (*images.OURS, "vllm"):
        image = images.vllm() if part == "vllm" else images.ours(part)
        images.buildah("push", *flags, image, f"docker://{address}/specrelease-{part}:{tag}")
        say(f"Pushed the {part} image, of {images.size_of(image)}")
    return tag


@contextmanager
def on_a_machine(scratch: Path, *, keep: bool) -> Iterator[Target]:
    images.need("buildah", "docker-registry", "mke2fs", "qemu-system-x86_64")
    say("Building the machine's disk and the images")
    home = images.cache("node")
    command = [sys.executable, "-m", "tests.node.machine", *map(str, (home, *machine.disks()))]
    sandbox = Sandbox(home, node=["/usr/bin/env", f"--chdir={ROOT}", *command])
    with registry.on_loopback(machine.STORAGE, scratch) as address:
        login = f"--creds={registry.LOGIN}"
        tag = push_all(address, "--tls-verify=false", login, "--compression-format=zstd")
    if sandbox.running and BootPlan.load(Home(home)).node[2:] != command:
        sandbox.down()  # It was kept, and has other layers.
    sandbox.up(None, detach=keep, progress=say)
    try:
        say(f"Waiting for the node, {'on KVM' if machine.has_kvm() else 'under emulation'}")
        say(f"Its console is {sandbox.logs / 'node.log'}")
        kubectl = Kubectl(sandbox.env())

        def is_ready() -> bool:
            if "node exited" in (sandbox.logs / "sandbox.log").read_text():
                sys.exit("The machine has stopped. Its console says why")
            return " Ready " in kubectl("get", "nodes")

        wait_for("the node", is_ready, 1800)
        login = registry.docker_config(machine.REGISTRY)
        yield Target(sandbox.env(), machine.REGISTRY, tag, login, not machine.has_kvm())
    finally:
        if keep:
            say(f"To end it: SPECRELEASE_SANDBOX={home} specrelease sandbox down")
        else:
            sandbox.down()


@contextmanager
def on_their_cluster(scratch: Path, given: argparse.Namespace) -> Iterator[Target]:
    """The tests get a kubeconfig that holds that context alone."""
    tools = {"PATH": f"{programs.fetch(say)}{os.pathsep}{os.environ['PATH']}"}
    view = ["kubectl", "config", "view", "--minify", "--flatten", f"--context={given.context}"]
    with (kubeconfig := scratch / "kubeconfig").open("w") as file:
        if subprocess.run(view, env=os.environ | tools, stdout=file).returncode:
            sys.exit(1)
    login = [f"--authfile={given.authfile}"] if given.authfile else []
    tag = given.tag or push_all(given.registry, *login)
    secret = given.authfile.read_text() if given.authfile else json.dumps({"auths": {}})
    yield Target(tools | {"KUBECONFIG": str(kubeconfig)}, given.registry, tag, secret)


def main() -> int:
    given, rest = parse()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        place = on_their_cluster(scratch, given) if given.context else None
        with place or on_a_machine(scratch, keep=given.keep) as target:
            target.save(file := scratch / "target.json")
            # Helm's own variables outrank a kubeconfig.
            env = {key: it for key, it in os.environ.items() if not key.startswith("HELM_")}
            pytest = [sys.executable, "-m", "pytest", "tests/node", "-xv", "--durations=0", *rest]
            code = subprocess.run(pytest, env=env | {VARIABLE: str(file)}, cwd=ROOT).returncode
    say("Failed" if code else "Passed")
    return code


if __name__ == "__main__":
    sys.exit(main())

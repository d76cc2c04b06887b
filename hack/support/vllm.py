"""Real vLLM outside any cluster, on a free loopback port, with the arguments of a pod."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import requests
import yaml

from hack.support import ROOT
from hack.support.kubectl import Kubectl, wait_for
from specrelease_api.bundle import Bundle
from specrelease_api.engines import driver_of, with_control
from specrelease_api.pod import SHIM_VARIABLE
from specrelease_api.wire import Json
from specrelease_pod.agent.stage import copy_shim
from specrelease_sandbox import fetcher, vllm_cpu


def example() -> Json:
    return dict(yaml.safe_load((ROOT / "examples/vllm-cpu.yaml").read_text()))


def example_bundle(**parts: Json) -> Bundle:
    return with_control(Bundle.model_validate(example()["spec"]["bundle"] | parts))


def customise(kubectl: Kubectl, release: Json, code: str) -> None:
    """Has each Python process of the release's pods begin with `code`, as if vLLM had changed."""
    # The agent has the same variables, and may need the path that the tests run on.
    path = ":".join(filter(None, ("/newer", os.environ.get("PYTHONPATH"))))
    kubectl("create", "configmap", "newer", f"--from-literal=sitecustomize.py={code}")
    pod = release["spec"]["template"]["spec"]
    pod["volumes"] = [{"name": "newer", "configMap": {"name": "newer"}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "newer", "mountPath": "/newer"}]
    pod["containers"][0]["env"].append({"name": "PYTHONPATH", "value": path})


def environment(shim: Path | None = None) -> dict[str, str]:
    env = os.environ | vllm_cpu.ENV | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    if shim:
        copy_shim(shim)
        env |= {"PYTHONPATH": str(shim), SHIM_VARIABLE: str(shim)}
    return env


@contextlib.contextmanager
def serving(
    bundle: Bundle, added: Sequence[str], env: Mapping[str, str], log: Path
) -> Iterator[str]:
    """Its URL, once it is healthy. `added` follows the arguments for the target alone."""
    for model in filter(None, (bundle.target.model, bundle.proposer.model)):
        if not model.startswith("/"):
            fetcher.fetch(model, None)
    words = [*driver_of(bundle).target_arguments(bundle, ["chat"]), *(bundle.runtime.args or ())]
    words[words.index("--port") + 1] = str(port := free_port())
    command, url = (
        [str(vllm_cpu.ensure() / "vllm"), "serve", *words, *added],
        f"http://127.0.0.1:{port}",
    )

    def is_healthy() -> bool:
        assert process.poll() is None, log.read_text()[-3000:]
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=60).ok
        return False

    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=env, cwd=log.parent, stdout=file, stderr=file, process_group=0
        )
    try:
        wait_for("vLLM", is_healthy, 900)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])

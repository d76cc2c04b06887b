"""These need a real kubelet: `make test-node`. All that they make is in two namespaces, but for the
chart's CRDs, ClusterRoles and admission policy."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from hack.support.cluster import CHART
from hack.support.kubectl import Kubectl, StepFailed
from hack.support.tiny import write_checkpoint
from tests.node.target import VARIABLE, Target

NAME = "specrelease-test"
"""Of the releases' namespace, and of the chart's release."""
PATIENCE = 2400
"""In seconds. An emulated node takes many minutes to unpack an image and to import torch."""


@pytest.fixture(scope="session")
def target():
    if VARIABLE not in os.environ:
        pytest.exit("run these with `make test-node`", 2)
    return Target(**json.loads(Path(os.environ[VARIABLE]).read_text()))


@contextmanager
def namespace(target, name):
    kubectl = Kubectl(target.env, name)
    kubectl("create", "namespace", name)  # Fails if it exists, so none of another's is deleted.
    try:
        kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        secret = "registry", "--type=kubernetes.io/dockerconfigjson"
        data = "--from-file=.dockerconfigjson=/dev/stdin"
        kubectl("create", "secret", "generic", *secret, data, stdin=target.docker_config)
        yield kubectl
    finally:
        kubectl("delete", "namespace", name)


@pytest.fixture(scope="session")
def system(target):
    """The operator's namespace."""
    ours = "app.kubernetes.io/name=specrelease,!specrelease.io/release"
    if others := Kubectl(target.env)("get", "deployments", "--all-namespaces", "-l", ours):
        pytest.exit(f"a cluster takes one operator, and this one has:\n{others}", 2)
    with namespace(target, f"{NAME}-system") as kubectl:
        yield kubectl


@pytest.fixture(scope="session")
def kubectl(target, system, tmp_path_factory):
    """The releases' namespace."""
    # The sandbox's vLLM has kernels for this size of head alone.
    shape = {"head_dim": 64, "num_attention_heads": 2, "max_position_embeddings": 2048}
    model = write_checkpoint(tmp_path_factory.mktemp("model"), **shape)
    with namespace(target, NAME) as kubectl:
        kubectl("create", "configmap", "model", f"--from-file={model}")
        yield kubectl


@pytest.fixture(scope="session")
def helm(target, system, kubectl):
    def helm(verb, *arguments):
        command = ["helm", verb, NAME, "-n", system.namespace, "--timeout=20m", *arguments]
        done = subprocess.run(command, env=os.environ | target.env, capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr

    values = [f"watchNamespaces={{{NAME}}}", "operator.imagePullSecrets[0].name=registry"]
    values += [f"operator.replicas={target.operators}"]
    for part in ("operator", "agent", "runtime"):
        values += [f"{part}.image.repository={target.repository(part)}"]
        values += [f"{part}.image.tag={target.tag}"]
    owner = r"-o=jsonpath={.metadata.name}:{.metadata.annotations.meta\.helm\.sh/release-name}"
    crd = kubectl("get", "crd/speculativereleases.specrelease.io", "--ignore-not-found", owner)
    if crd and not crd.endswith(f":{NAME}"):
        values += ["crds.install=false"]  # They are someone else's.
    try:
        # Helm's own wait ends at the Deployment's progress deadline, which emulation can pass.
        helm("install", str(CHART), *(f"--set={it}" for it in values))
        ready = f"--for=jsonpath={{.status.readyReplicas}}={target.operators}"
        system("wait", f"deployment/{NAME}", ready, f"--timeout={PATIENCE}s")
        yield helm
    finally:
        helm("uninstall", "--ignore-not-found")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """The namespace is about to go, so a failure takes its state along."""
    report = yield
    places = [item.funcargs[it] for it in ("system", "kubectl") if it in item.funcargs]
    for kubectl in places if report.failed else ():
        logs = "logs", "--all-containers", "--prefix", "--tail=40", "--ignore-errors"
        for asked in (("get", "pods"), ("events",), (*logs, "-l", "!none")):
            try:
                report.sections.append((" ".join(asked[:2]), kubectl(*asked)))
            except StepFailed as failure:
                report.sections.append((asked[0], str(failure)))
    return report

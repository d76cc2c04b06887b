"""Runs the release workflow's steps against a registry on loopback, and uses what they made.

All but the build runs in a network namespace with no route out. It signs with a key of its own,
where the workflow signs with its identity. Arguments go to `buildah build`.
"""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import yaml

from hack.support import ROOT
from hack.support.kubectl import Kubectl
from specrelease_sandbox import programs
from specrelease_sandbox.cluster import Sandbox
from tests.node import images, registry

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
RELEASE, FILES = ROOT / "hack/scripts/release.sh", ROOT / "build/release/files"
_INSIDE = "--inside"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def build(flags):
    images.need("buildah", "docker-registry", "ip")
    programs.fetch(print)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["PATH"] = f"{run(RELEASE, 'tools').strip()}:{os.environ['PATH']}"
    run("actionlint", cwd=ROOT)
    run("shellcheck", RELEASE)
    refused = subprocess.run([RELEASE, "build", "v0.0.0"], capture_output=True, text=True)
    assert refused.returncode and "v0.0.0 needs pyproject.toml" in refused.stderr
    with images.build_flags() as ours:
        run(RELEASE, "build", f"v{VERSION}", *ours, *flags)
    (wheel,) = FILES.glob("*-abi3-*.whl")
    wanted = {"specrelease_runtime/kernels/c/_compiled.abi3.so", "specrelease_cli/chart/Chart.yaml"}
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())
    for part in images.OURS:
        listed = json.loads((FILES / f"specrelease-{part}.spdx.json").read_text())["packages"]
        names = {it["name"] for it in listed}
        assert {"specrelease", "aiohttp", "libc6"} <= names
        assert ("torch" in names) == (part == "runtime")


def publish(scratch, address):
    """As the workflow does, from its logins on."""
    user, password = registry.LOGIN.split(":")
    login = address, "--username", user, "--password-stdin"
    run("crane", "auth", "login", *login, input=password)
    run("helm", "registry", "login", "--plain-http", *login, input=password)
    run(RELEASE, "publish", f"v{VERSION}", f"{address}/team")
    run("cosign", "generate-key-pair", cwd=scratch)
    run("cosign", "signing-config", "create", f"--out={scratch}/services.json")
    run("cosign", "trusted-root", "create", f"--out={scratch}/trust.json")
    offline = f"--signing-config={scratch}/services.json", f"--trusted-root={scratch}/trust.json"
    run(RELEASE, "sign", f"--key={scratch}/cosign.key", *offline)


def verify(scratch, address):
    key = f"--key={scratch}/cosign.pub", f"--trusted-root={scratch}/trust.json"
    key += ("--insecure-ignore-tlog",)
    run("cosign", "verify", *key, f"{address}/team/charts/specrelease:{VERSION}")
    for part in images.OURS:
        image = f"{address}/team/specrelease-{part}:{VERSION}"
        run("cosign", "verify", *key, image)
        run("cosign", "verify-attestation", *key, "--type=spdxjson", image)
        assert f"{image}@{run('crane', 'digest', image).strip()}" in read("install.yaml")
    run("cosign", "verify-blob", *key, "--bundle=SHA256SUMS.sigstore.json", "SHA256SUMS", cwd=FILES)
    run("sha256sum", "--check", "SHA256SUMS", cwd=FILES)


def install(scratch, address):
    chart = f"oci://{address}/team/charts/specrelease"
    rendered = run("helm", "template", "--plain-http", chart, f"--version={VERSION}")
    assert all(f"{address}/team/specrelease-{it}:{VERSION}" in rendered for it in images.OURS)
    assert "Pod" not in {it["kind"] for it in yaml.safe_load_all(read("install.yaml")) if it}
    sandbox = Sandbox(scratch / "sandbox")
    sandbox.up(None, detach=False)
    kubectl = Kubectl(sandbox.env(), "specrelease-system")
    kubectl("apply", "--server-side", "-f", str(FILES / "install.yaml"))
    kubectl("rollout", "status", "deployment/specrelease", "--timeout=10m")
    sandbox.down()


def read(name):
    return (FILES / name).read_text()


if __name__ == "__main__":
    if sys.argv[1:] != [_INSIDE]:
        build(sys.argv[1:])
        alone = "unshare", "--map-root-user", "--net"
        sys.exit(subprocess.call([*alone, sys.executable, "-m", "tests.release", _INSIDE]))
    run("ip", "link", "set", "lo", "up")
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        scratch = Path(folder)
        os.environ |= {"DOCKER_CONFIG": folder, "HELM_CONFIG_HOME": folder}
        os.environ |= {"COSIGN_PASSWORD": "", "HELM_PUSH_FLAGS": "--plain-http"}
        with registry.on_loopback(scratch / "registry", scratch) as address:
            for step in (publish, verify, install):
                step(scratch, address)
    print("Published, verified and installed:", *sorted(it.name for it in FILES.iterdir()))

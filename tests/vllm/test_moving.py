"""The story of docs/moving.md, on real vLLM with a tiny model and two adapters."""

import json

import pytest
import requests
import yaml
from typer.testing import CliRunner

from hack.support import ROOT
from hack.support.kubectl import wait_for
from hack.support.lora import write_adapter
from hack.support.streams import Streams
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, RELEASE_LABEL, ROLLBACK
from specrelease_api.status import Phase
from specrelease_cli.main import app
from tests.pod.agent.models import write_ascii_checkpoint

pytestmark = [pytest.mark.cluster, pytest.mark.model, pytest.mark.timeout(3600)]

NAMES = ("assistant", "sql", "support")
ASK = {"prompt": "one two three " * 3, "max_tokens": 24, "temperature": 0}
BODIES = [ASK | {"model": it, "stream_options": {"include_usage": True}} for it in NAMES]
LOOKUP = ["--speculative-config.prompt_lookup_min=1", "--speculative-config.prompt_lookup_max=3"]
START_SECONDS = 1200


def their_service(models):
    """The example, on one thread, with a folder of the host for its PVC."""
    write_ascii_checkpoint(models / "base", 40, head_dim=64, max_position_embeddings=4096)
    for seed, name in enumerate(NAMES[1:]):
        write_adapter(models / name, seed, inputs=256, outputs=64, layers=2)
    deployment, service = yaml.safe_load_all((ROOT / "examples/moving/deployment.yaml").read_text())
    deployment["spec"]["replicas"] = 1
    pod = deployment["spec"]["template"]["spec"]
    pod["volumes"] = [{"name": "models", "hostPath": {"path": str(models)}}]
    (server,) = pod["containers"]
    del server["resources"]
    server["args"][0] += " --dtype float32 --enforce-eager --kv-cache-memory-bytes 100M"
    variables = {"OMP_NUM_THREADS": "1", "USER": "llm", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    server["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    server["readinessProbe"]["timeoutSeconds"] = 30
    backend = {"service": {"name": "llm", "port": {"number": 80}}}
    rules = [{"http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}}]
    ingress = {"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "spec": {"rules": rules}}
    return deployment, service, ingress | {"metadata": {"name": "llm"}}


def test_a_deployment_is_imported_moved_promoted_and_rolled_back_with_no_failed_request(
    kubectl, sandbox, tmp_path
):
    def apply(*documents):
        kubectl("apply", "-f", "-", stdin="\n".join(map(json.dumps, documents)))

    def answers():
        replies = (requests.post(f"{url}/v1/completions", json=ASK | {"model": it}) for it in NAMES)
        return [it.json()["choices"][0]["text"] for it in replies]

    def metrics():
        return requests.get(f"{url}/metrics", timeout=60).text

    def go_on():
        since = len(streams.ended)
        wait_for("every model", lambda: {it for *_, it in streams.ended[since:]} == {*NAMES})

    # The default level allows no hostPath.
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=privileged")
    apply(*their_service(tmp_path / "models"))
    imported = CliRunner().invoke(app, ["import", "deployment/llm"], env=sandbox.env())
    assert imported.exit_code == 0, imported.output
    release, url = yaml.safe_load(imported.stdout), sandbox.gateway_url
    apply(release)
    wait_for("their pod", lambda: requests.get(f"{url}/health", timeout=60).ok, START_SECONDS)
    before = answers()
    assert len(set(before)) == len(NAMES) and "specrelease_rung" not in metrics()

    with Streams(url, BODIES, clients=2, pause=0.5) as streams:
        go_on()
        kubectl("label", "service", "llm", f"{RELEASE_LABEL}=llm")
        first = kubectl.follow("llm", lambda it: it.holds("Ready"), seconds=START_SECONDS)
        wait_for("the move", lambda: "specrelease_rung" in metrics())
        go_on()
        assert answers() == before
        kubectl("scale", "deployment", "llm", "--replicas=0")

        load = f"{url}/v1/load_lora_adapter"
        for name, code in (("later", 200), ("sql", 403)):
            body = {"lora_name": name, "lora_path": "/models/support"}
            assert requests.post(load, json=body, timeout=300).status_code == code
        assert requests.post(f"{url}/v1/completions", json=ASK | {"model": "later"}).ok

        spec = release["spec"]
        spec["bundle"]["proposer"] = {"method": "ngram", "maxDepth": 4, "args": LOOKUP}
        spec["rollout"] = {"keepPriorSeconds": 3600}
        # No look is reached, so that no timing decides anything.
        gate = {"blockSeconds": 3, "blockDecodeTimes": 0, "looks": [640]}
        spec["canary"] = {"stages": [{"name": "full", "exposure": 90}], "gate": gate}
        apply(release)
        status = kubectl.follow("llm", lambda it: it.stage, seconds=START_SECONDS)
        kubectl("annotate", "specrel", "llm", f"{PROMOTE}={status.attempt}")
        kubectl.follow("llm", lambda it: it.holds("Promoted") and it.state is Rung.ENABLED)
        status = kubectl.follow("llm", lambda it: len(it.adapters or ()) == len(NAMES))
        assert [it.name for it in status.adapters] == ["(none)", "sql", "support"]
        assert any(it.acceptance_percent for it in status.adapters)
        wait_for("its metrics", lambda: 'adapter="sql",result="accepted"' in metrics())
        assert answers() == before

        kubectl("annotate", "specrel", "llm", f"{ROLLBACK}=PRIOR_RELEASE")
        status = kubectl.follow("llm", lambda it: it.phase is Phase.ROLLED_BACK)
        assert status.stable.release_id == first.release_id
        go_on()
        assert answers() == before
    assert streams.failures == []

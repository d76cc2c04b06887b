"""Services as their owners write them, and the pod that an imported release runs."""

import copy
import json

import yaml
from typer.testing import CliRunner

from specrelease_api.release import ReleaseSpec
from specrelease_cli.main import app
from specrelease_operator.manifests.pod_template import serving_template
from specrelease_operator.manifests.stock_template import stock_template
from specrelease_operator.manifests.workloads import workload_of
from specrelease_sandbox.node.environment import expand
from tests.links import OURS

MODULE = ["python3", "-m", "vllm.entrypoints.openai.api_server"]
POD_IP = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
SERVICE = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": "llm"},
    "spec": {"selector": {"app": "llm"}, "ports": [{"port": 80, "targetPort": 8000}]},
}
_EAGLE = '{"method": "eagle3", "model": "org/head", "num_speculative_tokens": 3, "revision": "r"}'
_SCRIPT = """
exec vllm serve "$MODEL" \\
  --port 8000 --served-model-name "a b" c $EXTRA \\
  --kv-events-config "{\\"topic\\": \\"kv@${POD_IP}@$(MODEL)\\"}" \\
  --chat-template '{{ $x }}'  # That is all.
"""
VLLM = {
    "the guide": {
        "command": ["/bin/sh", "-c"],
        "args": ["vllm serve org/m --trust-remote-code --max_num_batched_tokens 1024"],
    },
    "production-stack": {
        "command": [
            *("/opt/venv/bin/vllm", "serve", "org/m", "--host", "0.0.0.0", "--port", "8000"),
            *("--enable-lora", "--no-enable-prefix-caching", "--max-model-len", "16384"),
            *("--dtype", "bfloat16", "--tensor-parallel-size", "2", "--max_loras", "4"),
            *("--kv-transfer-config", '{"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}'),
        ],
        "env": [{"name": "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "value": "True"}],
    },
    "a script with variables": {
        "command": ["bash", "-euc", _SCRIPT],
        "env": [
            {"name": "MODEL", "value": "org/m"},
            {"name": "EXTRA", "value": "--seed 1  --enforce-eager"},
            POD_IP,
        ],
    },
    "the module": {
        "command": MODULE,
        "args": ["--seed=1", "--model=org/m", "--max-model-len=32K", "--revision", "v1", "-O3"],
    },
    "the image's entry point": {"args": ["--model", "org/m", "-tp", "2", "--max-num-seq", "8"]},
    "experts": {"args": ["org/m", "-dp", "4", "-tp=2", "--enable_expert_parallel", "-pp", "1"]},
    "a head": {"args": ["org/m", "--speculative-config", _EAGLE, "-tp", "1", "-tp", "4"]},
    "dotted keys": {
        "args": [
            *("org/m", "--speculative-config.method=suffix", "-cc.cudagraph_mode=NONE"),
            *("--speculative-config.num_speculative_tokens", "8"),
            *("--speculative-config.suffix_decoding_min_token_prob", "0.2"),
        ]
    },
    "adapters": {
        "args": [
            *("/models/m", "--enable-lora", "--lora-modules"),
            *(f"adapter-{n}=/adapters/number-{n}" for n in range(100)),
            '{"name": "sql", "path": "/a=b", "base_model_name": "/models/m"}',
        ]
    },
}
_SPLIT = ["org/m", "-tp", "8", "-pp", "2", "--nnodes=2", "--master-addr", "$(LWS_LEADER_ADDRESS)"]
_SPLIT += ["--node-rank", "$(LWS_WORKER_INDEX)", "--speculative-config", _EAGLE]
_SGLANG = "python3 -m sglang.launch_server --model-path org/m --tp 16 --nnodes $(LWS_GROUP_SIZE)"
_SGLANG += " --node-rank $(LWS_WORKER_INDEX) --dist-init-addr $(LWS_LEADER_ADDRESS):5000"
_RAY = "/ray.sh leader --ray_cluster_size=$(LWS_GROUP_SIZE); vllm serve org/m -tp 8 -pp 2"
GROUPS = {
    "vllm": ({"args": _SPLIT}, {"args": [*_SPLIT, "--headless"]}),
    "sglang": ({"command": [*_SGLANG.split(), "--port=40000"]}, {"command": _SGLANG.split()}),
    "ray": (
        {"command": ["sh", "-c", _RAY]},
        {"command": ["sh", "-c", "/ray.sh worker --ray_address=$(LWS_LEADER_ADDRESS)"]},
    ),
}
"""The engines' containers in a leader and in a worker."""


def group(leader, worker, of_group=(), **spec):
    leader, worker = (deployment(it)["spec"]["template"] for it in (leader, worker))
    pods = {"size": 2, "leaderTemplate": leader, "workerTemplate": worker} | dict(of_group)
    head = {"kind": "LeaderWorkerSet", "metadata": {"name": "llm"}}
    return head | {"spec": {"leaderWorkerTemplate": pods} | spec}


def deployment(container, pod=(), **spec):
    server = {"name": "server", "image": "vllm/vllm-openai:v0.35.0"} | copy.deepcopy(container)
    pod = dict(pod)
    pod["containers"] = [server, *pod.get("containers", ())]
    template = {"metadata": {"labels": {"app": "llm", "team": "a"}}, "spec": pod}
    head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "llm"}}
    return head | {"spec": {"template": template} | spec}


def run(*documents, flags=()):
    text = json.dumps({"kind": "List", "items": documents})
    return CliRunner().invoke(app, ["import", "-", *flags], input=text, catch_exceptions=False)


def imported(*documents, flags=()):
    result = run(*documents, flags=flags)
    assert result.exit_code == 0, result.stderr
    return yaml.safe_load(result.stdout)["spec"]


def _pod(written):
    """One that speculates if the release does."""
    spec = ReleaseSpec.model_validate(written)
    sealed = spec.bundle.replace(runtime=spec.bundle.runtime.replace(image_generation=2))
    plain = serving_template("llm", spec, sealed, labels={}, seal="s", credentials=OURS)
    names = list(spec.service.served_model_names)
    pod = stock_template(plain, spec.bundle, names, {}, speculative=spec.bundle.speculates)
    return pod, spec


def rendered(written):
    """The engine's container."""
    return _pod(written)[0]["spec"]["containers"][0]


def rendered_group(written):
    pod, spec = _pod(written)
    workload = workload_of(spec.bundle)
    stored = {"spec": workload.spec(pod, {}, spec.bundle, 1, spec)}
    return [template["spec"]["containers"][0] for template, _ in workload.templates(stored)]


def started(container):
    """Its command line and variables, as the sandbox's kubelet would make them."""
    env = {"LWS_LEADER_ADDRESS": "the-leader", "LWS_WORKER_INDEX": "1", "LWS_GROUP_SIZE": "2"}
    for it in container.get("env", ()):
        env[it["name"]] = expand(it["value"], env) if "value" in it else f"the-{it['name']}"
    words = [*container.get("command", ("vllm", "serve")), *container.get("args", ())]
    return [expand(it, env) for it in words], env

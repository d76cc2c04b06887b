import subprocess

import pytest

from specrelease_api.bundle import Bundle
from specrelease_api.pod import SHIM_FOLDER, SHIM_VARIABLE
from specrelease_api.release import ReleaseSpec
from specrelease_operator.manifests.pod_template import serving_template
from specrelease_operator.manifests.stock_template import stock_template
from specrelease_operator.traffic.service import leads_to_release, redirected
from specrelease_sandbox.node.environment import expand
from tests.api.samples import BUNDLE
from tests.links import OURS

RUNTIME = {"engine": "sglang", "image": "e", "agentImage": "a", "args": ["--log-level=$(KEY)"]}
THEIRS = {
    "name": "runtime",
    "resources": {"limits": {"nvidia.com/gpu": 4}},
    "env": [{"name": "SGLANG_SIMULATE_ACC_LEN", "value": "4"}, {"name": "HF_TOKEN", "value": "t"}],
}


def containers(*, speculative, shim=False, theirs=THEIRS, **runtime):
    sealed = Bundle.model_validate(BUNDLE | {"runtime": RUNTIME | runtime})
    spec = ReleaseSpec(bundle=sealed, template={"spec": {"containers": [theirs]}})
    plain = serving_template("chat", spec, sealed, labels={}, seal="s", credentials=OURS)
    pod = stock_template(plain, sealed, ["chat"], {}, speculative=speculative, shim=shim)["spec"]
    return *pod["initContainers"], *pod["containers"]


def test_the_engine_gets_the_gpus_and_the_agent_gets_the_ports():
    stage, engine, agent = containers(speculative=True)
    assert [it["image"] for it in (stage, engine, agent)] == ["a", "e", "a"]
    assert engine["resources"] == THEIRS["resources"] and "limits" not in agent["resources"]
    assert [port["name"] for port in agent["ports"]] == ["http", "control"] and not engine["ports"]
    assert THEIRS["env"][1] in stage["env"] and "--log-level=$$(KEY)" in engine["args"]
    assert {"name": "SGLANG_SIMULATE_ACC_LEN", "value": "-1"} in engine["env"]


@pytest.mark.parametrize(
    ("seal", "package"), [({}, "specrelease_runtime"), ({"imageGeneration": 2}, "specrelease_pod")]
)
def test_each_seal_is_started_with_the_commands_of_its_image(seal, package):
    stage, _, agent = containers(speculative=True, **seal)
    assert agent["command"] == ["python", "-m", f"{package}.agent"]
    assert stage["command"] == ["python", "-m", f"{package}.agent.stage"]


def test_the_two_kinds_of_pod_differ_only_in_speculation():
    plain, speculative = (containers(speculative=it)[1] for it in (False, True))
    added = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", "6"]
    assert speculative == plain | {"args": plain["args"] + added}


def test_an_adopted_service_changes_only_in_where_it_leads():
    ports = [{"name": "api", "port": 80, "targetPort": 8080, "nodePort": 30080}, {"port": 9}]
    selector = {"specrelease.io/release": "chat"}
    theirs = {"metadata": {"labels": selector}, "spec": {"type": "NodePort", "ports": ports}}

    def ours(port):
        return {"spec": {"selector": selector, "ports": [{"port": port, "targetPort": "http"}]}}

    moved = redirected(theirs, ours(80))
    expected = [ports[0] | {"targetPort": "http"}, ports[1]]
    assert moved["spec"] == {"type": "NodePort", "selector": selector, "ports": expected}
    assert leads_to_release(moved) and not leads_to_release(theirs)
    assert redirected(theirs, ours(8000)) is None


@pytest.mark.parametrize("shim", [False, True])
def test_only_a_pod_with_a_shim_is_given_it_and_its_proposer(shim):
    every = containers(speculative=False, shim=shim, engine="vllm", control="auto")
    env = [{it["name"]: it.get("value") for it in container["env"]} for container in every]
    assert [SHIM_VARIABLE in it for it in env] == [shim] * 3
    assert (SHIM_FOLDER in str(every[1]["command"])) == shim
    assert {it in every[1]["args"] for it in ("--scheduler-cls", "--speculative-config")} == {shim}
    for container in every:
        assert any(SHIM_FOLDER.startswith(it["mountPath"]) for it in container["volumeMounts"])


@pytest.mark.parametrize(
    ("env", "given", "path"),
    [
        ([], {}, ""),
        ([], {"PYTHONPATH": "/of the/image"}, ":/of the/image"),
        ([{"valueFrom": {"configMapKeyRef": {"key": "k"}}}], {"PYTHONPATH": "/map"}, ":/map"),
        ([{"value": "/written"}], {"PYTHONPATH": "/image"}, ":/written"),
        ([{"value": ""}], {"PYTHONPATH": "/image"}, ""),
    ],
)
def test_the_shim_goes_before_the_path_that_the_engine_would_have_had(env, given, path):
    theirs = {"name": "runtime", "env": [it | {"name": "PYTHONPATH"} for it in env]}
    runtime = {"engine": "vllm", "control": "auto", "command": ["/usr/bin/printenv", "PYTHONPATH"]}
    _, engine, _ = containers(speculative=False, shim=True, theirs=theirs, **runtime)
    variables = given | {it["name"]: it["value"] for it in engine["env"] if "value" in it}
    command = [expand(word, variables) for word in engine["command"]]
    assert subprocess.check_output(command, env=variables, text=True) == f"{SHIM_FOLDER}{path}\n"
    assert ("/bin/sh" in command) == all("value" not in it for it in env)


def test_the_engine_starts_by_the_user_s_command_and_only_named_variables_are_expanded():
    command, args = ["sh", "-c", 'start "$@"', "sh"], ["--at=$(IP):$(KEY)"]
    _, engine, _ = containers(speculative=False, command=command, args=args, expand=["IP"])
    assert engine["command"] == ["sh", "-c", 'start "$$@"', "sh"]
    assert engine["args"][-1] == "--at=$(IP):$$(KEY)"
    assert containers(speculative=False, command=[])[1]["command"] == []

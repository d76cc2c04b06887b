"""Pods that fit a cluster's quotas, taints and policies."""

import subprocess
from dataclasses import replace

import pytest

from hack.support.kubectl import wait_for
from specrelease_api import pod as contract
from specrelease_api.release import ReleaseSpec
from specrelease_api.validation import validate
from specrelease_operator.manifests.owned import Manifests
from tests.api.samples import BUNDLE
from tests.links import CHART, OURS

RELEASE = {"metadata": {"namespace": "a", "name": "chat", "uid": "1"}, "spec": {}}
SIZED = {"requests": {"cpu": 4, "memory": "8Gi"}, "limits": {"cpu": 4, "memory": "8Gi"}}
WITH_GPU = SIZED | {"limits": SIZED["limits"] | {"nvidia.com/gpu": 1}}
OTHER = {"limits": {"memory": "3Gi"}}


def pods(own=(), pod=(), *, engine="vllm", generation=2, chart=CHART, labels=None, **more):
    """The serving pod and the sealing one."""
    runtime = {"engine": engine, "image": "e", "imageGeneration": generation}
    pod = dict(pod)
    pod["containers"] = [{"name": "runtime", **dict(own)}, *pod.get("containers", ())]
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = ReleaseSpec(bundle=BUNDLE | {"runtime": runtime}, template=template, **more)
    manifests = Manifests(RELEASE, spec, OURS, chart)
    made = manifests.deployment("r", spec.bundle, 1), manifests.seal_job("r")
    return [it["spec"]["template"] for it in made]


def containers(template):
    every = template["spec"].get("initContainers", []) + template["spec"]["containers"]
    return {it["name"]: it for it in every}


def test_a_quota_finds_requests_and_limits_on_every_container_and_a_gpu_only_on_the_users():
    fetch = {"name": "fetch", "image": "f", "resources": WITH_GPU}
    serving, sealing = map(containers, pods({"resources": WITH_GPU}, {"initContainers": [fetch]}))
    added = [serving["agent"], serving["stage"], *sealing.values()]
    assert len(added) == 5
    for it in added:
        named = {bound: set(amounts) for bound, amounts in it["resources"].items()}
        assert named == {"requests": {"cpu", "memory"}, "limits": {"cpu", "memory"}}


@pytest.mark.parametrize("generation", [None, 2])
def test_the_resources_of_each_container_that_we_add_can_be_set(generation):
    sizes = {
        "containers": [{"name": "agent", "resources": OTHER}],
        "initContainers": [{"name": "stage", "resources": OTHER}],
    }
    serving, sealing = pods((), sizes, generation=generation, sealing={"resources": OTHER})
    added = [containers(serving)[it] for it in ("agent", "stage")] + sealing["spec"]["containers"]
    assert [it["resources"] for it in added] == [OTHER] * 4
    assert len(serving["spec"]["containers"]) == 2 and not sealing["spec"]["initContainers"]
    assert list(containers(pods((), sizes, engine="specrelease")[0])) == ["runtime"]


def test_validate_names_what_is_wrong_with_those_settings():
    agent = {"name": "agent", "resources": OTHER, "env": []}
    spec = {"template": {"spec": {"containers": [agent]}}, "bundle": BUNDLE}
    spec["sealing"] = {"resources": {"limits": {"memory": "2GB"}}}
    found = {str(it).partition(":")[0] for it in validate({"spec": spec}) if it.path[0] == "spec"}
    assert found == {"spec.template.spec.containers[0].env", "spec.sealing.resources.limits.memory"}


def test_the_sealing_pod_has_only_its_own_labels_and_no_rule_about_pods_holds_it_up():
    rule = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "chat"}}}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": [rule]}
    pod = {"affinity": {"podAffinity": required, "podAntiAffinity": required}}
    serving, sealing = pods((), pod, labels={"app": "chat"}, sealing={"labels": {"egress": "hub"}})
    assert {"app", "egress"} & {*serving["metadata"]["labels"]} == {"app"}
    assert {"app", "egress"} & {*sealing["metadata"]["labels"]} == {"egress"}
    assert "required" not in str(sealing["spec"]["affinity"])


@pytest.mark.parametrize(("assigns", "user"), [(False, 65532), (True, None)])
def test_no_user_is_named_where_the_cluster_assigns_one(assigns, user):
    serving, sealing = pods(chart=replace(CHART, assigns_users=assigns))
    rights = serving["spec"], containers(sealing)["specrelease-engine"]
    assert [it["securityContext"].get("runAsUser") for it in rights] == [user, user]
    assert assigns == ("65532" not in str([serving, sealing]))


def test_pods_are_spread_over_nodes_unless_the_template_has_its_own_rule():
    (spread,) = pods()[0]["spec"]["topologySpreadConstraints"]
    assert spread["whenUnsatisfiable"] == "ScheduleAnyway"
    assert "specrelease.io/revision" not in spread["labelSelector"]["matchLabels"]
    apart = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    for pod in ({"topologySpreadConstraints": []}, {"affinity": apart}):
        assert not pods((), pod)[0]["spec"].get("topologySpreadConstraints")


@pytest.mark.parametrize("engine", ["specrelease", "vllm"])
def test_a_port_needs_no_name(engine):
    ports = [{"containerPort": 5557}, {"containerPort": 5557, "protocol": "UDP"}]
    serving, _ = pods({"ports": [*ports, {"containerPort": 8000}]}, engine=engine)
    every = [port for it in serving["spec"]["containers"] for port in it["ports"]]
    assert every[:2] == ports and [it["containerPort"] for it in every].count(8000) == 1


def test_the_users_command_runs_first_and_the_engine_then_waits_for_the_drain(tmp_path):
    hook = {"exec": {"command": ["cp", str(tmp_path / "hook"), str(tmp_path / "it ran")]}}
    engine = containers(pods({"lifecycle": {"preStop": hook}})[0])["runtime"]
    words = engine["lifecycle"]["preStop"]["exec"]["command"]
    (serving := tmp_path / contract.SERVING_FILE).touch()
    with subprocess.Popen([it.replace(contract.STATE_FOLDER, str(tmp_path)) for it in words]) as sh:
        try:
            wait_for(
                "the hook",
                lambda: {it.name for it in tmp_path.iterdir()} == {"it ran", "serving"},
                30,
            )
            assert sh.poll() is None
        finally:
            serving.unlink()


@pytest.mark.parametrize(
    ("hook", "moved"),
    [
        ({"sleep": {"seconds": 9}}, {"sleep": {"seconds": 9}}),
        ({"httpGet": {"port": "admin"}}, {"httpGet": {"port": 9}}),
    ],
)
def test_any_other_hook_of_the_users_holds_the_agent_back(hook, moved):
    own = {"lifecycle": {"preStop": hook}, "ports": [{"name": "admin", "containerPort": 9}]}
    serving = containers(pods(own)[0])
    assert serving["agent"]["lifecycle"] == {"preStop": moved}
    assert "exec" in serving["runtime"]["lifecycle"]["preStop"]


def test_none_of_this_changes_the_pods_of_a_seal_of_the_first_generation():
    own = {"lifecycle": {"preStop": {"sleep": {"seconds": 9}}}, "ports": [{"containerPort": 9}]}
    assert (
        pods(own, generation=None, chart=replace(CHART, assigns_users=True))[0]
        == pods(generation=None)[0]
    )

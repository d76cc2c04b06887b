from pathlib import Path

import pytest
import yaml

from specrelease_api.pod import BUNDLE_VARIABLE, SERVED_NAMES_VARIABLE
from specrelease_api.release import ReleaseSpec
from specrelease_operator.manifests.pod_template import sealing_template, serving_template
from tests.links import OURS

GPU = list(yaml.safe_load_all((Path(__file__).parents[3] / "examples/gpu.yaml").read_text()))[-1]


def serving(**spec):
    parsed = ReleaseSpec.model_validate(GPU["spec"] | spec)
    sealed = parsed.bundle.replace(runtime=parsed.bundle.runtime.replace(image="frozen:1"))
    return serving_template(
        "chat", parsed, sealed, labels={"ours": "1"}, seal="s", credentials=OURS
    )


def env(template):
    return {item["name"]: item for item in template["spec"]["containers"][0]["env"]}


def test_the_users_settings_reach_the_serving_pod():
    pod = serving()["spec"]
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert container["startupProbe"]["failureThreshold"] == 720
    assert container["startupProbe"]["httpGet"]["path"] == "/health"
    assert (pod["securityContext"]["fsGroup"], pod["securityContext"]["runAsNonRoot"]) == (
        65532,
        True,
    )
    assert {mount["name"] for mount in container["volumeMounts"]} == {
        v["name"] for v in pod["volumes"]
    }


def test_a_template_cannot_change_what_the_bundle_decides():
    own = {"name": "runtime", "image": "other", "command": ["sh"], "args": ["-c"]}
    template = serving(
        template={"metadata": {"labels": {"ours": "0"}}, "spec": {"containers": [own]}}
    )
    (container,) = template["spec"]["containers"]
    assert (container["image"], container["command"][0]) == ("frozen:1", "python")
    assert "args" not in container
    assert template["metadata"]["labels"] == {"ours": "1"}


def test_a_probe_with_its_own_action_gets_no_second_one():
    own = {"name": "runtime", "livenessProbe": {"tcpSocket": {"port": 8000}}}
    (container,) = serving(template={"spec": {"containers": [own]}})["spec"]["containers"]
    assert "httpGet" not in container["livenessProbe"]


def test_pods_hold_neither_the_control_token_nor_cluster_credentials():
    template = serving()
    assert OURS.token not in str(template)
    assert template["spec"]["automountServiceAccountToken"] is False


def test_the_users_text_is_not_expanded_by_the_kubelet():
    names = env(serving(service={"servedModelNames": ["$(HF_TOKEN)"]}))[SERVED_NAMES_VARIABLE]
    assert "$$(HF_TOKEN)" in names["value"]


@pytest.mark.parametrize("wanted", ["HF_TOKEN", "HF_HOME", BUNDLE_VARIABLE])
def test_the_sealing_job_has_the_token_and_the_cache_but_no_gpu(wanted):
    spec = ReleaseSpec.model_validate(GPU["spec"])
    template = sealing_template(spec, spec.bundle, labels={})
    assert wanted in env(template)
    assert "gpu" not in str(template["spec"]["containers"])
    assert "models" in {volume["name"] for volume in template["spec"]["volumes"]}


@pytest.mark.parametrize(("rollout", "seconds"), [({}, 600), ({"drainDeadlineSeconds": 9}, 9)])
def test_a_stopping_pod_has_until_the_drain_deadline_whatever_the_template_says(rollout, seconds):
    pod = serving(rollout=rollout, template={"spec": {"terminationGracePeriodSeconds": 30}})
    assert pod["spec"]["terminationGracePeriodSeconds"] == seconds

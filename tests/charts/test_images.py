import shutil

import pytest

from hack.support.cluster import CHART
from tests.charts.rendering import render

PUBLISHED = "runtime.image.repository=host/us/specrelease-runtime"


@pytest.mark.parametrize(
    ("is_published", "values", "agent"),
    [
        (False, [], "specrelease-runtime:0.1.0"),
        (False, ["runtime.image.repository=mine", "runtime.image.tag=7", "agent=null"], "mine:7"),
        (False, ["agent.image.repository=small"], "small:0.1.0"),
        (False, ["agent.image.repository=small", "agent.image.tag=2"], "small:2"),
        (True, [PUBLISHED], "host/us/specrelease-agent:0.1.0"),
        (True, [PUBLISHED, "runtime.image.tag=2@sha256:a"], "host/us/specrelease-agent:2"),
        (True, ["runtime.image.repository=mirror/runtime"], "mirror/runtime:0.1.0"),
    ],
)
def test_the_agent_has_an_image_that_the_cluster_can_pull(tmp_path, is_published, values, agent):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    if is_published:
        with (chart / "Chart.yaml").open("a") as file:
            file.write("annotations: {specrelease.io/registry: host/us}\n")
    (operator,) = (
        it for it in render("operator.yaml", *values, chart=chart) if "template" in it["spec"]
    )
    (container,) = operator["spec"]["template"]["spec"]["containers"]
    assert {"name": "SPECRELEASE_AGENT_IMAGE", "value": agent} in container["env"]


@pytest.mark.parametrize("template", ["operator.yaml", "test.yaml"])
def test_the_charts_own_pods_pass_a_quota_on_requests_and_limits(template):
    (pod,) = (it["spec"] for it in render(template) if it["kind"] in ("Deployment", "Pod"))
    for container in pod.get("template", {"spec": pod})["spec"]["containers"]:
        given = container["resources"]
        assert given["requests"].keys() == given["limits"].keys() == {"cpu", "memory"}

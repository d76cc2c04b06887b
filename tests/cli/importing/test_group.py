import pytest

from tests.cli.importing.sources import (
    GROUPS,
    SERVICE,
    group,
    imported,
    rendered_group,
    run,
    started,
)

GPUS = {"resources": {"limits": {"nvidia.com/gpu": "8"}}}


@pytest.mark.parametrize("form", ["vllm", "sglang"])
def test_the_set_that_a_release_makes_is_imported_as_that_release(form):
    first = imported(group(*GROUPS[form]))
    made = [{k: it[k] for k in ("command", "args", "image")} for it in rendered_group(first)]
    again = imported(group(*made))["bundle"]
    for it in (again, first["bundle"]):
        it["runtime"]["topology"] = {"tp": 1, "pp": 1, "ep": 1} | it["runtime"]["topology"]
    assert again == first["bundle"] and again["runtime"]["topology"]["nodes"] == 2


def test_workers_that_join_through_ray_keep_their_command_and_the_leader_gets_no_flags():
    theirs = GROUPS["ray"]
    leader, worker = rendered_group(imported(group(*theirs)))
    assert started(worker)[0] == started(theirs[1])[0] and "the-leader" in started(worker)[0][-1]
    assert "--ray_cluster_size=2" in leader["command"][2] and "--nnodes" not in leader["args"]


def test_the_service_of_its_leaders_and_its_placement_are_kept():
    placement = {"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"}
    theirs = group(*(it | GPUS for it in GROUPS["vllm"]), replicas=3)
    theirs["metadata"]["annotations"] = placement
    selector = {"leaderworkerset.sigs.k8s.io/name": "llm"}
    service = SERVICE | {"spec": SERVICE["spec"] | {"selector": selector | {"app": "llm"}}}
    owned = {"name": "peers", "ownerReferences": [{"kind": "LeaderWorkerSet"}]}
    spec = imported(theirs, service, SERVICE | {"metadata": owned, "spec": {"selector": selector}})
    assert spec["template"]["metadata"] == {"labels": {"team": "a"}, "annotations": placement}
    assert (spec["replicas"], spec["service"]["name"]) == (3, "llm")


LEADER, WORKER = GROUPS["vllm"]


@pytest.mark.parametrize(
    ("theirs", "named"),
    [
        (group(LEADER, WORKER | GPUS), "workers' resources"),
        (group(LEADER, WORKER | {"args": [*WORKER["args"], "--seed=1"]}), "workers' arguments"),
        (group(LEADER, WORKER, of_group={"subGroupPolicy": {"subGroupSize": 1}}), "subGroupPolicy"),
        (group({"args": ["org/m"]}, {"args": ["org/m"]}), "--nnodes"),
        (group(LEADER, WORKER, of_group={"size": "two"}), "no number"),
    ],
)
def test_what_a_group_cannot_carry_over_is_named(theirs, named):
    result = run(theirs)
    assert (result.exit_code, result.stdout) == (1, "") and named in result.stderr

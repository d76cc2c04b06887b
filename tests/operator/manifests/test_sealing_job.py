import pytest

from specrelease_api.bundle import Bundle
from specrelease_api.compatibility import SealResult
from specrelease_api.pod import BUNDLE_VARIABLE
from specrelease_api.pod_fields import pod_findings
from specrelease_api.release import ReleaseSpec
from specrelease_operator.manifests.images import by_digest
from specrelease_operator.manifests.sealing_job import job_spec, read_job
from specrelease_operator.settings import ChartValues

OURS, THEIRS, PIN = (f"sha256:{digit * 64}" for digit in "abc")
BUNDLE = {"target": {"model": "/models/$(A)"}, "proposer": {"method": "ngram"}}
TIME = "2026-01-01T00:00:00Z"


@pytest.mark.parametrize(
    ("image", "reported", "sealed"),
    [
        ("host:5000/team/app:1", f"host:5000/team/app@{OURS}", f"host:5000/team/app@{OURS}"),
        ("host:5000/app", f"host:5000/app@{OURS}", f"host:5000/app@{OURS}"),
        ("localhost:5001/app:1", f"localhost:5001/app@{OURS}", f"localhost:5001/app@{OURS}"),
        ("app:1", f"docker.io/library/app@{OURS}", f"app@{OURS}"),
        ("app:1", f"docker-pullable://app@{OURS}", f"app@{OURS}"),
        ("host/app:1", f"mirror/other@{OURS}", f"host/app@{OURS}"),
        (f"app:1@{PIN}", f"app@{OURS}", f"app:1@{PIN}"),
        ("app:1", OURS, "app:1"),
        ("app:1", f"docker://{OURS}", "app:1"),
        ("app:1", OURS.removeprefix("sha256:"), "app:1"),
        ("app:1", f"docker.io/library/import-2026-01-31@{OURS}", "app:1"),
        ("app:1", f"localhost/app@{OURS}", "app:1"),
    ],
)
def test_an_image_is_pinned_to_a_digest_that_it_can_be_pulled_by(image, reported, sealed):
    assert by_digest(image, reported) == sealed


def job_for(**changes):
    spec = ReleaseSpec(bundle=Bundle.model_validate(BUNDLE | changes))
    metadata = {"uid": "job", "creationTimestamp": TIME}
    return {"metadata": metadata, "spec": job_spec(spec, ChartValues("", "", "ours:1"), {})}


def run(job, engine=None):
    own, *others = job["spec"]["template"]["spec"]["containers"]
    (text,) = (it["value"] for it in own["env"] if it["name"] == BUNDLE_VARIABLE)
    given = Bundle.model_validate_json(text.replace("$$", "$"))
    answer = SealResult(bundle=given.replace(target=given.target.replace(checkpoint=PIN)))
    ended = {"terminated": {"message": answer.abridged(given).model_dump_json(exclude_none=True)}}
    failed = {"imageID": f"theirs@{THEIRS}", "state": {"terminated": {"exitCode": 127}}}
    statuses = [{"name": own["name"], "imageID": f"ours@{OURS}", "state": ended}]
    statuses += [{"name": it["name"]} | (engine or failed) for it in others]
    status = {"phase": "Pending" if engine else "Failed", "containerStatuses": statuses}
    return read_job(
        job,
        [
            {
                "metadata": {"ownerReferences": [{"uid": "job"}], "name": "p"},
                "status": status,
            }
        ],
        {},
    )


def test_the_charts_tag_is_sealed_as_the_digest_that_the_job_ran():
    assert run(job_for()).result.bundle.runtime.image == f"ours@{OURS}"


def test_a_stock_engines_image_is_sealed_too_however_its_container_ends():
    runtime = run(job_for(runtime={"engine": "vllm"})).result.bundle.runtime
    assert (runtime.image, runtime.agent_image) == (f"vllm/vllm-openai@{THEIRS}", f"ours@{OURS}")


def test_an_engine_image_that_cannot_be_pulled_holds_the_seal_up_and_is_named():
    waiting = {"imageID": "", "state": {"waiting": {"reason": "ErrImagePull", "message": "vllm"}}}
    job = run(job_for(runtime={"engine": "vllm"}), engine=waiting)
    assert (job.result, job.problem) == (None, "ErrImagePull: vllm")


def test_an_engine_image_with_a_digest_is_not_pulled_for_sealing():
    job = job_for(runtime={"engine": "vllm", "image": f"theirs@{PIN}"})
    assert len(job["spec"]["template"]["spec"]["containers"]) == 1
    assert run(job).result.bundle.runtime.image == f"theirs@{PIN}"


@pytest.mark.parametrize("runtime", [{}, {"engine": "vllm", "agentImage": "ours:0"}])
def test_a_sealed_file_keeps_the_tags_that_its_receipt_was_made_for(runtime):
    file = {
        "target": BUNDLE["target"] | {"checkpoint": PIN},
        "runtime": runtime | {"image": "old:0"},
        "evidence": {"receipt": PIN},
    }
    assert run(job_for(**file)).result.bundle == Bundle.model_validate(BUNDLE | file)


def test_a_receipt_pinned_by_hand_does_not_keep_the_image_from_being_sealed():
    assert run(job_for(evidence={"receipt": PIN})).result.bundle.runtime.image == f"ours@{OURS}"


def test_a_name_too_long_for_a_digest_is_never_stored():
    assert "no room" in run(job_for(runtime={"image": "a" * 200})).result.unavailable


def test_no_fixed_deadline_ends_a_job_that_is_still_reading():
    assert "activeDeadlineSeconds" not in str(job_for())


@pytest.mark.parametrize(
    ("limits", "given", "tag"),
    [
        ({"cpu": 4, "nvidia.com/gpu": 0}, None, ":server-b9222"),
        ({"nvidia.com/gpu": "1"}, None, ":server-cuda-b9222"),
        ({"nvidia.com/mig-1g.10gb": 1}, None, ":server-cuda-b9222"),
        ({"amd.com/gpu": 2}, None, ":server-rocm-b9222"),
        ({"nvidia.com/gpu": 1}, "mine:1", "mine:1"),
    ],
)
def test_llama_cpp_s_default_image_follows_the_pod_s_devices(limits, given, tag):
    spec = ReleaseSpec(
        bundle=Bundle.model_validate(BUNDLE | {"runtime": {"engine": "llama.cpp", "image": given}}),
        template={"spec": {"containers": [{"name": "runtime", "resources": {"limits": limits}}]}},
    )
    pod = job_spec(spec, ChartValues("", "", "ours:1"), {})["template"]["spec"]
    assert pod["containers"][1]["image"].endswith(tag)


def test_the_lists_that_an_answer_leaves_out_come_back_from_the_job():
    runtime = {"engine": "vllm", "command": ["/start"], "args": ["--a=$(B)"], "expand": ["B"]}
    adapters = {"lora": [{"name": "a", "model": "/a"}]}
    sealed = run(job_for(runtime=runtime, adapters=adapters)).result.bundle.to_json()
    assert runtime.items() <= sealed["runtime"].items() and sealed["adapters"] == adapters


@pytest.mark.parametrize(
    "source", [{"persistentVolumeClaim": {"claimName": "m"}}, {"image": {"reference": "m:1"}}]
)
def test_the_job_reads_a_model_from_the_volume_that_the_pods_will(source):
    mount, volume = {"name": "m", "mountPath": "/models"}, {"name": "m"} | source
    pod = {"volumes": [volume], "containers": [{"name": "runtime", "volumeMounts": [mount]}]}
    spec = ReleaseSpec(bundle=Bundle.model_validate(BUNDLE), template={"spec": pod})
    job = job_spec(spec, ChartValues("", "", "ours:1"), {})["template"]["spec"]
    assert volume in job["volumes"] and mount in job["containers"][0]["volumeMounts"]
    assert not list(pod_findings(spec.template.spec))


@pytest.mark.parametrize(
    ("runtime", "of_chart", "image"),
    [
        ({}, "agent:1", "ours:1"),
        ({"engine": "vllm"}, "agent:1", "agent:1"),
        ({"engine": "vllm"}, "", "ours:1"),
        ({"engine": "vllm", "agentImage": "mine:1"}, "agent:1", "mine:1"),
    ],
)
def test_only_our_own_engine_is_sealed_by_the_large_image(runtime, of_chart, image):
    spec = ReleaseSpec(bundle=BUNDLE | {"runtime": runtime})
    job = job_spec(spec, ChartValues("", "", "ours:1", agent_image=of_chart), {})
    assert job["template"]["spec"]["containers"][0]["image"] == image

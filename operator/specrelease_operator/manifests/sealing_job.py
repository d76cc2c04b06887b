"""The Job that seals a bundle, and its answer.

The Job pins the models. The images are pinned here, to those that the node ran its pod from.
"""

from collections.abc import Mapping
from datetime import datetime

from pydantic import ValidationError

from specrelease_api.bundle import Bundle, Runtime
from specrelease_api.compatibility import SealResult
from specrelease_api.engines import driver_of
from specrelease_api.names import RUNTIME_CONTAINER
from specrelease_api.pod import BUNDLE_VARIABLE
from specrelease_api.release import ReleaseSpec
from specrelease_api.wire import Json
from specrelease_operator.cluster import is_owned
from specrelease_operator.cluster.conditions import condition_of, explain, problem_of, runtime_state
from specrelease_operator.manifests.images import by_digest, has_digest
from specrelease_operator.manifests.pod_template import sealing_template
from specrelease_operator.manifests.stock_template import ENGINE_CONTAINER, with_engine_image
from specrelease_operator.settings import ChartValues
from specrelease_operator.world import SealJob


def job_spec(spec: ReleaseSpec, settings: ChartValues, labels: Json) -> Json:
    bundle = spec.bundle
    runtime, image = bundle.runtime, settings.runtime_image
    if runtime.is_stock:
        runtime = runtime.replace(agent_image=runtime.agent_image or settings.agent_image or image)
        driver = driver_of(bundle)
        builds = driver.device_images.items()
        fitting = (it for maker, it in builds for name in spec.devices if name.startswith(maker))
        image = next(fitting, driver.image)
    image = runtime.image or image
    bundle = bundle.replace(runtime=runtime.replace(image=image))
    template = sealing_template(spec, bundle, labels=labels)
    if runtime.is_stock and not (has_digest(image) or bundle.is_sealed_file):
        template = with_engine_image(template, bundle, assigns_users=settings.assigns_users)
    # No deadline: reading a model takes as long as it is large, and the Job ends if it is stuck.
    return {"backoffLimit": 0, "template": template}


def read_job(job: Json, pods: list[Json], complaints: Mapping[str, str]) -> SealJob:
    pod = next((pod for pod in pods if is_owned(pod, job)), None)
    ended = runtime_state(pod).get("terminated") if pod else None
    if pod and ended and (result := _with_images(_seal_result(ended, job), job, pod)):
        return SealJob(result=result, finished_at=_finished_at(job, ended))
    if over := ending_of(job):
        why = explain("the sealing Job ended with no answer", over.get("message"))
        ended_at = datetime.fromisoformat(over["lastTransitionTime"])
        return SealJob(result=SealResult(unavailable=why), finished_at=ended_at)
    if pod is not None and pod["status"].get("phase") != "Pending":
        return SealJob()
    waiting_since = datetime.fromisoformat(job["metadata"]["creationTimestamp"])
    problem = (problem_of(pod) if pod else None) or complaints.get((pod or job)["metadata"]["name"])
    return SealJob(waiting_since=waiting_since, problem=problem)


def ending_of(job: Json) -> Json:
    return condition_of(job, "Failed") or condition_of(job, "Complete")


def _with_images(result: SealResult, job: Json, pod: Json) -> SealResult | None:
    """None until the node has reported each image."""
    if (sealed := result.bundle) is None or given_bundle(job).is_sealed_file:
        return result
    reported = {it["name"]: it.get("imageID") for it in pod["status"]["containerStatuses"]}
    containers = {"image": RUNTIME_CONTAINER}
    if sealed.runtime.is_stock:
        containers = {"image": ENGINE_CONTAINER, "agentImage": RUNTIME_CONTAINER}
    runtime = sealed.runtime.to_json()
    for field, container in containers.items():
        if not has_digest(runtime[field]):
            if not (image_id := reported.get(container)):
                return None
            runtime[field] = by_digest(runtime[field], image_id)
    try:
        return SealResult(bundle=sealed.replace(runtime=Runtime.model_validate(runtime)))
    except ValidationError:
        return SealResult(unavailable="the image's name leaves no room for its digest")


def given_bundle(job: Json) -> Bundle:
    env = job["spec"]["template"]["spec"]["containers"][0]["env"]
    text = next(it["value"] for it in env if it["name"] == BUNDLE_VARIABLE)
    return Bundle.model_validate_json(text.replace("$$", "$"))


def _finished_at(job: Json, ended: Json) -> datetime:
    return datetime.fromisoformat(ended.get("finishedAt") or job["metadata"]["creationTimestamp"])


def _seal_result(ended: Json, job: Json) -> SealResult:
    message = ended.get("message", "")
    try:
        result = SealResult.model_validate_json(message)
    except ValidationError:
        result = SealResult()
    if result != SealResult():
        return result.in_full(given_bundle(job))
    last_line = message.strip().rpartition("\n")[2]
    why = f"the sealing Job exited with {ended.get('exitCode')} ({ended.get('reason')})"
    return SealResult(unavailable=explain(why, last_line))

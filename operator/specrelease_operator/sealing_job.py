"""The Job that seals a bundle, and its answer."""

from datetime import datetime

from pydantic import ValidationError

from specrelease_api.compatibility import SealResult
from specrelease_api.engines import driver_of
from specrelease_api.release import ReleaseSpec
from specrelease_api.wire import Json
from specrelease_operator.conditions import condition_of, explain, problem_of, runtime_state
from specrelease_operator.objects import is_owned
from specrelease_operator.pod_template import sealing_template
from specrelease_operator.settings import Settings
from specrelease_operator.world import SealJob

_SEAL_JOB_SECONDS = 1800


def job_spec(spec: ReleaseSpec, settings: Settings, labels: Json) -> Json:
    bundle = spec.bundle
    runtime, image = bundle.runtime, settings.runtime_image
    if runtime.is_stock:
        runtime = runtime.replace(agent_image=runtime.agent_image or image)
        image = driver_of(bundle).image
    runtime = runtime.replace(image=runtime.image or image)
    return {
        "backoffLimit": 0,
        "activeDeadlineSeconds": _SEAL_JOB_SECONDS,
        "template": sealing_template(spec, bundle.replace(runtime=runtime), labels=labels),
    }


def read_job(job: Json, pods: list[Json]) -> SealJob:
    pod = next((pod for pod in pods if is_owned(pod, job)), None)
    ended = runtime_state(pod).get("terminated") if pod else None
    if ended is not None:
        return SealJob(result=_seal_result(ended), finished_at=_finished_at(job, ended))
    if over := condition_of(job, "Failed") or condition_of(job, "Complete"):
        why = explain("the sealing Job ended with no answer", over.get("message"))
        ended_at = datetime.fromisoformat(over["lastTransitionTime"])
        return SealJob(result=SealResult(unavailable=why), finished_at=ended_at)
    if pod is not None and pod["status"].get("phase") != "Pending":
        return SealJob()
    waiting_since = datetime.fromisoformat(job["metadata"]["creationTimestamp"])
    return SealJob(waiting_since=waiting_since, problem=problem_of(pod) if pod else None)


def _finished_at(job: Json, ended: Json) -> datetime:
    return datetime.fromisoformat(ended.get("finishedAt") or job["metadata"]["creationTimestamp"])


def _seal_result(ended: Json) -> SealResult:
    message = ended.get("message", "")
    try:
        result = SealResult.model_validate_json(message)
    except ValidationError:
        result = SealResult()
    if result != SealResult():
        return result
    last_line = message.strip().rpartition("\n")[2]
    why = f"the sealing Job exited with {ended.get('exitCode')} ({ended.get('reason')})"
    return SealResult(unavailable=explain(why, last_line))

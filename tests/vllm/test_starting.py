"""Real vLLM, changed so that it does not start, as a version that we have not seen might not."""

import json

import pytest

from hack.support import vllm
from hack.support.kubectl import wait_for
from specrelease_api.engines import DRIVERS
from specrelease_api.names import SPECULATIVE_LABEL
from specrelease_operator.cluster.conditions import problem_of

pytestmark = [pytest.mark.model, pytest.mark.timeout(1800)]

NO_MODULE = 'import sys; sys.modules["vllm.v1.core.sched.async_scheduler"] = None'
NO_FLAG = """import argparse
parse = argparse.ArgumentParser.parse_known_args
def without(self, *args, **kwargs):
    self._option_string_actions.pop("--worker-extension-cls", None)
    return parse(self, *args, **kwargs)
argparse.ArgumentParser.parse_known_args = without"""
NO_TABLE = """import pydantic.dataclasses
make = pydantic.dataclasses.dataclass
def without(cls=None, **kwargs):
    if getattr(cls, "__name__", "") == "SpeculativeConfig":
        del cls.__annotations__["num_speculative_tokens_per_batch_size"]
    return make(cls, **kwargs)
pydantic.dataclasses.dataclass = without"""
WANTS_A_CLASS = """from vllm.config import SchedulerConfig
get = SchedulerConfig.get_scheduler_cls
def checked(self):
    kind = get(self)
    assert issubclass(kind, object)
    return kind
SchedulerConfig.get_scheduler_cls = checked"""


def problem(folder, change="", *added):
    """As status would give it, from what the kubelet would keep."""
    (told := folder / "termination-log").touch()
    env, bundle = vllm.environment(folder), vllm.example_bundle()
    (folder / "sitecustomize.py").write_text(
        "from specrelease_pod.shim import last_words\n"
        f"last_words.TERMINATION_FILE = {str(told)!r}\n{change}"
    )
    added = [*DRIVERS["vllm"].shim_arguments(bundle), *added]
    with pytest.raises(AssertionError), vllm.serving(bundle, added, env, folder / "log"):
        pass
    ended = {"message": told.read_text() or (folder / "log").read_text()[-2048:]}
    waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
    container = {"state": waiting, "lastState": {"terminated": ended}}
    return problem_of({"status": {"containerStatuses": [container]}})


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (NO_FLAG, "unrecognized arguments: --worker-extension-cls"),
        (NO_TABLE, "num_speculative_tokens_per_batch_size"),
        (WANTS_A_CLASS, "its shim failed with TypeError: issubclass"),
    ],
    ids=["flag", "table", "class"],
)
def test_the_shim_is_blamed(tmp_path, change, why):
    words = problem(tmp_path, change)
    assert why in (DRIVERS["vllm"].blames_shim(words) or ""), words


def test_an_unrelated_failure_gives_its_root_cause(tmp_path):
    words = problem(tmp_path, "", "--kv-cache-memory-bytes", "1M")
    assert "No available memory" in words and DRIVERS["vllm"].blames_shim(words) is None, words


@pytest.mark.cluster
def test_a_release_whose_shim_cannot_be_imported_falls_back_and_says_why(kubectl):
    release = vllm.example()
    vllm.customise(kubectl, release, NO_MODULE)
    kubectl("apply", "-f", "-", stdin=json.dumps(release))
    why = "not switched live because its shim failed with ModuleNotFoundError"
    kubectl.follow("chat", lambda it: any(why in c.message for c in it.conditions), seconds=900)

    def has_only_pods_with_no_shim():
        pods = [
            it
            for it in kubectl.parts("pods", "chat")
            if SPECULATIVE_LABEL in it["metadata"]["labels"]
        ]
        return len(pods) == 2 and "--scheduler-cls" not in json.dumps([it["spec"] for it in pods])

    wait_for("a pod of each kind", has_only_pods_with_no_shim)

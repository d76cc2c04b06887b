"""vLLM with the shim, behind the agent, keeps every promise."""

import pytest
from yarl import URL

from hack.support.vllm import environment, example, serving
from specrelease_api.engines import driver_of, with_control
from specrelease_api.pod import SHIM_VARIABLE
from tests.conformance import pods
from tests.conformance.every_pod import *  # noqa: F403
from tests.conformance.switching import *  # noqa: F403
from tests.runtime.pods import sealed

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder, usual = tmp_path_factory.mktemp("pod"), example()["spec"]["bundle"]
    model = pods.write_target(folder)
    bundle = sealed(model, usual["proposer"], runtime=usual["runtime"] | pods.LIMITS)
    # In a lower precision, a round of another width may tip a near tie.
    bundle = with_control(bundle.replace(target=bundle.target.replace(dtype="float32")))
    added, shim = driver_of(bundle).shim_arguments(bundle), folder / "shim"
    with (
        serving(bundle, added, environment(shim), folder / "engine-log") as url,
        pods.agent(bundle, folder, URL(url).port, {SHIM_VARIABLE: str(shim)}) as pod,
    ):
        yield pod

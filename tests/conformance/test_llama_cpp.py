"""llama.cpp, speculating behind the agent. It is not switched live."""

import pytest

from specrelease_api.engines import driver_of
from specrelease_api.pod import IMAGE_GENERATION, MODELS_FOLDER, SPECULATIVE_VARIABLE
from specrelease_pod.agent.stage import stage
from specrelease_sandbox import programs
from tests.conformance import pods
from tests.conformance.every_pod import *  # noqa: F403
from tests.runtime.pods import Server, free_ports, sealed


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("pod"), free_ports(1)
    runtime = pods.LIMITS | {"engine": "llama.cpp", "imageGeneration": IMAGE_GENERATION}
    bundle = sealed(pods.write_target(folder), runtime=runtime)
    stage(bundle, folder / "staged", speculative=True)
    driver = driver_of(bundle)
    words = driver.target_arguments(bundle, [pods.NAME]) + driver.proposer_arguments(bundle)
    words = [word.replace(MODELS_FOLDER, str(folder / "staged")) for word in words]
    words[words.index("--port") + 1] = str(port)
    command = [programs.ensure(programs.LLAMA_CPP) / "llama-server", *words, "--threads", "1"]
    with (
        Server(command, port, folder / "engine-log"),
        pods.agent(bundle, folder, port, {SPECULATIVE_VARIABLE: "1"}) as pod,
    ):
        yield pod

"""Each case is in `scheduling.py`, since vLLM's environment has no pytest."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from hack.support.vllm import environment
from specrelease_sandbox import fetcher

pytestmark = pytest.mark.model

SCRIPT = Path(__file__).with_name("scheduling.py")
CASES = re.findall(r"^def (\w+)\(\):", SCRIPT.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def outcomes(vllm, tmp_path_factory):
    fetcher.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    env = environment(tmp_path_factory.mktemp("shim"))
    command = [vllm / "python", "-P", SCRIPT]
    ended = subprocess.run(
        command, input=json.dumps(CASES), env=env, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr[-3000:]
    return json.loads(ended.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", CASES)
def test_on_the_asynchronous_scheduler(outcomes, case):
    assert outcomes[case] is None, outcomes[case]

import asyncio
import os
import signal

import pytest

from specrelease_api.ladder import Rung
from specrelease_pod.serving.config import HANG_VARIABLE
from specrelease_pod.serving.hang import Pulse, until_hung
from tests.runtime.pods import ENDLESS, Pod, sealed

PROGRESS, IDLE, NONE, ALIVE, IN_A_STEP = Pulse
# Python runs this at the start of each of the pod's processes. Each delay is twice the limit.
SLOW_ENGINE = """
import pathlib, sys, time
if "specrelease_runtime.worker" in sys.orig_argv:
    time.sleep(2)
    from specrelease_runtime.engine.step import Engine
    verify, switch = Engine.verify, pathlib.Path(__file__).with_name("slow")

    def slowly(*arguments):
        until = time.monotonic() + 2 * switch.exists()
        switch.unlink(missing_ok=True)
        while time.monotonic() < until:
            pass
        return verify(*arguments)

    Engine.verify = slowly
"""


@pytest.mark.parametrize(
    ("pulses", "hangs"),
    [
        (3 * [NONE], True),
        (3 * [NONE, IDLE], True),
        (60 * [ALIVE], True),
        (180 * [IN_A_STEP], True),
        (500 * [IDLE], False),
        (3 * [*59 * [ALIVE], PROGRESS], False),
        (179 * [IN_A_STEP], False),
        (19 * [NONE, NONE, ALIVE], False),
    ],
)
async def test_an_engine_is_given_longer_the_more_life_it_shows(pulses, hangs):
    left = list(pulses)

    async def feel():
        return left.pop(0)

    if hangs:
        assert "the engine hangs" in await until_hung(feel, 0)
        assert set(left) <= {IDLE}
    else:
        with pytest.raises(IndexError):
            await until_hung(feel, 0)


async def test_a_slow_engine_is_waited_for_and_a_stopped_one_ends_its_requests_and_its_pod(
    target_folder, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(SLOW_ENGINE)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    with Pod(sealed(target_folder), tmp_path, {"PYTHONPATH": path, HANG_VARIABLE: "1"}) as pod:
        async with pod.control() as operator:
            await operator.direct(Rung.TARGET_ONLY, certify="1")
            await operator.until(lambda it: it.receipt)
            (tmp_path / "slow").touch()
            await pod.complete(**ENDLESS | {"max_tokens": 2})

            stream = pod.stream(**ENDLESS)
            await anext(stream)
            os.kill(pod.engine_pid, signal.SIGSTOP)
            whole = asyncio.create_task(pod.complete(**ENDLESS))
            assert [it async for it in stream][-1]["error"]["type"] == "server_error"
            with pytest.raises(AssertionError, match="the engine has stopped"):
                await whole
            report = await operator.until(lambda it: it.obstacle and it.meter.errors == 2)
            assert (report.rung, await pod.health()) == (Rung.UNLOADED, 503)
    assert "the engine hangs: it has shown no sign of life" in pod.log.read_text()

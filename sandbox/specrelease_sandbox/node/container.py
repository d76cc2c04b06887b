"""One container's life: started, probed, restarted and stopped."""

import asyncio
import signal
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from specrelease_sandbox.node import logs
from specrelease_sandbox.node.api import NodeApiError, Object, timestamp
from specrelease_sandbox.node.environment import ConfigError
from specrelease_sandbox.node.launch import START_FAILED, Launch
from specrelease_sandbox.node.probes import ProbeTarget, verdicts
from specrelease_sandbox.node.process import Process, StartError
from specrelease_sandbox.node.status import ContainerStatus, waiting

if TYPE_CHECKING:
    from specrelease_sandbox.node.pod import Pod

_LEAST_LIFE_SECONDS = 2
_MESSAGE_BYTES = 4096
_FALLBACK_LINES, _FALLBACK_BYTES = 80, 2048
_LONGEST_BACK_OFF = 60
_FORGIVEN_AFTER = 600


def back_off(crashes: int) -> int:
    """Seconds before a restart, as with the kubelet's ReduceDefaultCrashLoopBackOffDecay."""
    return min(1 << (crashes - 1), _LONGEST_BACK_OFF)


def restarts(policy: str, exit_code: int) -> bool:
    return policy == "Always" or (policy == "OnFailure" and exit_code != 0)


class Container:
    def __init__(self, pod: "Pod", spec: Object, restart_policy: str, first_reason: str) -> None:
        self._pod, self._spec, self._restart_policy = pod, spec, restart_policy
        self._log_file = pod.log_file(spec["name"])
        self.status = ContainerStatus(spec["name"], spec["image"], waiting(first_reason))
        self.process: Process | None = None
        self.log: logs.Log | None = None
        self.previous_log: logs.Log | None = None

    def wait(self, reason: str, message: str = "") -> None:
        if self.status.state != waiting(reason, message):
            self._update(state=waiting(reason, message))
            if message:
                logs.append(self._log_file, f"[{reason}] {message}\n".encode())

    def abandon(self) -> None:
        """Mark it as over, because its pod is."""
        unknown = {"exitCode": 137, "reason": "ContainerStatusUnknown"}
        if "terminated" not in self.status.state:
            self._update(state=self.status.last_state or {"terminated": unknown}, last_state={})
        self._update(finished=True, ready=False, started=False)

    async def run(self) -> None:
        """Return once it has ended for good, or its pod is stopping."""
        clock = asyncio.get_running_loop().time
        crashes = 0
        while launch := await self._pod.unless_stopped(self._configure()):
            began = clock()
            ended = {"terminated": await self._run_once(launch)}
            code = ended["terminated"]["exitCode"]
            if self._pod.stopping.is_set() or not restarts(self._restart_policy, code):
                self._update(state=ended, ready=False, started=False, finished=True)
                return
            crashes = 1 if clock() - began > _FORGIVEN_AFTER else crashes + 1
            self._update(last_state=ended, ready=False, started=False)
            delay = back_off(crashes)
            self.wait("CrashLoopBackOff", f"back-off {delay}s restarting failed container")
            await self._pod.unless_stopped(asyncio.sleep(delay))

    async def _configure(self) -> Launch:
        while True:
            try:
                pulled = self._pod.site.pull(self._spec)
                launch = await self._pod.site.launch(self._pod.object, self._spec, pulled)
                self.status = replace(self.status, image_id=pulled.image_id)
                return launch
            except (NodeApiError, ConfigError, OSError) as error:
                self.wait("CreateContainerConfigError", str(error))
            await asyncio.sleep(2)

    async def _run_once(self, launch: Launch) -> Object:
        if self.log:
            self._update(restarts=self.status.restarts + 1)
        log = logs.Log(self._log_file)
        self.previous_log, self.log = self.log, log
        started_at = timestamp()
        try:
            process = await Process.start(launch)
        except (StartError, OSError) as error:
            log.write(f"{error}\n".encode())
            log.close()
            code, reason, message = START_FAILED, "StartError", str(error)
        else:
            self._update(state={"running": {"startedAt": started_at}})
            self.process = process
            code = await self._supervise(process, log)
            self.process = None
            log.close()
            reason, message = "Error" if code else "Completed", self._message(code, log)
        return {
            "exitCode": code,
            "reason": reason,
            "message": message,
            "startedAt": started_at,
            "finishedAt": timestamp(),
        }

    async def _supervise(self, process: Process, log: logs.Log) -> int:
        assert self._pod.site.address
        target = ProbeTarget(self._pod.site.address, self._spec.get("ports", []), process)
        unhealthy: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        async with asyncio.TaskGroup() as tasks:
            watchers = [
                tasks.create_task(self._probe(target, unhealthy)),
                tasks.create_task(self._stop_when_due(target, unhealthy)),
            ]
            code = await process.finish(log.write)
            for watcher in watchers:
                watcher.cancel()
        return code

    async def _probe(self, target: ProbeTarget, unhealthy: asyncio.Future[float]) -> None:
        """Keep readiness current. If it must be killed, resolve `unhealthy` to its grace period."""
        began = asyncio.get_running_loop().time()

        def condemn(name: str, failure: str) -> None:
            self._pod.warn("Unhealthy", f"{name} of {self.status.name} failed: {failure}")
            settings = self._pod.object["spec"] | self._spec.get(name, {})
            if not unhealthy.done():
                unhealthy.set_result(settings["terminationGracePeriodSeconds"])

        async def follow_liveness(probe: Object) -> None:
            async for failure in verdicts(probe, target.attempt, began):
                if failure:
                    condemn("livenessProbe", failure)

        hook = self._spec.get("lifecycle", {}).get("postStart")
        if hook and (failure := await target.attempt(hook)):
            condemn("postStart", failure)
            return
        probe = self._spec.get("startupProbe")
        if probe and (failure := await anext(verdicts(probe, target.attempt, began))):
            condemn("startupProbe", failure)
            return
        self._update(started=True)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_readiness(target, began))
            if probe := self._spec.get("livenessProbe"):
                tasks.create_task(follow_liveness(probe))

    async def _follow_readiness(self, target: ProbeTarget, began: float) -> None:
        if not (probe := self._spec.get("readinessProbe")):
            self._update(ready=True)
            return
        async for failure in verdicts(probe, target.attempt, began):
            self._update(ready=failure is None)
            if failure:
                self._pod.warn(
                    "Unhealthy", f"readinessProbe of {self.status.name} failed: {failure}"
                )

    async def _stop_when_due(self, target: ProbeTarget, unhealthy: asyncio.Future[float]) -> None:
        async def grace_period() -> float:
            return await unhealthy

        grace = await self._pod.unless_stopped(grace_period())
        async with asyncio.TaskGroup() as tasks:
            asking = tasks.create_task(self._ask_to_stop(target))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._pod.out_of_time.wait(), grace)
            asking.cancel()
        target.process.signal(signal.SIGKILL)

    async def _ask_to_stop(self, target: ProbeTarget) -> None:
        hook = self._spec.get("lifecycle", {}).get("preStop")
        if hook and (failure := await target.attempt(hook)):
            self._pod.warn("FailedPreStopHook", f"preStop of {self.status.name} failed: {failure}")
        # A real node is slower than this one, which would signal before any handler could be set.
        await asyncio.sleep(target.process.started_at + _LEAST_LIFE_SECONDS - time.monotonic())
        target.process.signal(signal.SIGTERM)

    def _message(self, code: int, log: logs.Log) -> str:
        message = self._pod.site.termination_log(self._spec).read_bytes()[-_MESSAGE_BYTES:]
        falls_back = self._spec["terminationMessagePolicy"] == "FallbackToLogsOnError"
        if code and falls_back and not message:
            message = b"".join(line.text for line in log.tail(_FALLBACK_LINES))[-_FALLBACK_BYTES:]
        return message.decode(errors="replace")

    def _update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._pod.changed.set()

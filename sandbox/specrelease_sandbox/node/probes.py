"""Probes and lifecycle hooks: the actions that they take, and when a probe changes its verdict."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import aiohttp

from specrelease_sandbox.node.api import Object
from specrelease_sandbox.node.process import Process, StartError

# Carries out a probe's or a hook's action, and returns why it failed if it did.
Attempt = Callable[[Object], Awaitable[str | None]]


@dataclass(frozen=True)
class ProbeTarget:
    address: str
    ports: list[Object]
    process: Process

    async def attempt(self, action: Object) -> str | None:
        try:
            async with asyncio.timeout(action.get("timeoutSeconds")):
                return await self._act(action)
        except TimeoutError:
            return "timed out"
        except (OSError, ValueError, StartError, aiohttp.ClientError) as error:
            return str(error) or type(error).__name__

    async def _act(self, action: Object) -> str | None:
        match action:
            case {"httpGet": request}:
                return await self._get(request)
            case {"tcpSocket": {"port": port}}:
                _, connection = await asyncio.open_connection(self.address, self._number(port))
                connection.close()
                return None
            case {"exec": {"command": command}}:
                code = await self.process.run_beside(command)
                return f"exit code {code}" if code else None
            case {"sleep": {"seconds": seconds}}:
                await asyncio.sleep(seconds)
                return None
        return "the sandbox supports only httpGet, tcpSocket, exec and sleep"

    async def _get(self, request: Object) -> str | None:
        origin = f"{request['scheme'].lower()}://{self.address}:{self._number(request['port'])}"
        url = f"{origin}/{request.get('path', '').removeprefix('/')}"
        headers = [(header["name"], header["value"]) for header in request.get("httpHeaders", [])]
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.get(url, headers=headers, ssl=False, allow_redirects=False) as response,
        ):
            return None if 200 <= response.status < 400 else f"HTTP status {response.status}"

    def _number(self, port: int | str) -> int:
        if isinstance(port, int):
            return port
        for declared in self.ports:
            if declared.get("name") == port:
                return int(declared["containerPort"])
        raise ValueError(f"the container has no port named {port}")


async def verdicts(probe: Object, attempt: Attempt, started: float) -> AsyncIterator[str | None]:
    """Probe for ever, yielding whenever a threshold is reached: None to pass, or why it fails."""
    clock = asyncio.get_running_loop().time
    await asyncio.sleep(started + probe.get("initialDelaySeconds", 0) - clock())
    streak, passing = 0, None
    while True:
        due = clock() + probe["periodSeconds"]
        failure = await attempt(probe)
        streak = streak + 1 if passing == (failure is None) else 1
        passing = failure is None
        if streak == probe["successThreshold" if passing else "failureThreshold"]:
            yield failure
        await asyncio.sleep(due - clock())

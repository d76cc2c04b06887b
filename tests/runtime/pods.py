"""A real pod process on loopback, and an operator's end of its control port."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp

from hack.support.scraping import scrape
from specrelease_api.bundle import Bundle, release_id
from specrelease_api.control import CONTROL_PATH, Directive, Grant, Mode, Report, Seen
from specrelease_api.ladder import Rung
from specrelease_evidence.evaluation.client import event_data
from specrelease_pod.sealing.seal import seal
from specrelease_runtime.kernels.build import kernel_build
from tests.links import OURS, give_identity

PATIENCE = 90
BUILT_IN = sys.executable, "-m", "specrelease_runtime.pod"
ON = Grant(mode=Mode.ON)
# With the tiny tokenizer, this confines output to a, b, c and d: one character for each token.
LETTERS = {str(token): 30 for token in range(67, 71)}
ENDLESS = {"prompt": "abcd", "max_tokens": 60_000, "seed": 3, "logit_bias": LETTERS}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def sealed(target, proposer=None, **rest):
    proposer = proposer or {"method": "ngram"}
    document = {"target": {"model": str(target)}, "proposer": proposer}
    bundle = Bundle.model_validate({"controller": {"policy": "fixed_k"}} | document | rest)
    result = seal(bundle, kernel_build())
    assert result.bundle, result.faults
    return result.bundle


async def eventually(probe):
    """The first true value of an async function."""
    async with asyncio.timeout(PATIENCE):
        while not (value := await probe()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return value


class Server:
    """The serving port of a process, from any event loop."""

    def __init__(self, command, port, log, env=None):
        self.url = f"http://127.0.0.1:{port}"
        self.log = Path(log)
        env = {**os.environ, "SPECRELEASE_THREADS": "1", **(env or {})}
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(command, env=env, stdout=output, stderr=output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def engine_pid(self):
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        return int(children.read_text().split()[0])

    async def health(self):
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", f"{self.url}/health") as response:
                return response.status

    async def ready(self):
        async def is_healthy():
            assert self.process.poll() is None, self.log.read_text()
            return await self.health() == 200

        await eventually(is_healthy)

    async def exited(self):
        return await asyncio.to_thread(self.process.wait, PATIENCE)

    async def metric(self, name, **labels):
        return await scrape(self.url, name, **labels)

    async def complete(self, **options):
        async with aiohttp.request("POST", f"{self.url}/v1/completions", json=options) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def stream(self, **options):
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        async with aiohttp.request("POST", f"{self.url}/v1/completions", json=options) as response:
            assert response.status == 200, await response.text()
            async for line in response.content:
                if (data := event_data(line)).startswith(b"{"):
                    yield json.loads(data)


class Pod(Server):
    def __init__(self, bundle, folder, env=None, program=BUILT_IN):
        self.release_id = release_id(bundle)
        self.termination_file = folder / "termination-log"
        (folder / "bundle.json").write_text(json.dumps(bundle.to_json()))
        port, control_port = free_ports(2)
        self.control_url = f"https://127.0.0.1:{control_port}{CONTROL_PATH}"
        self.term = self.sequence = 0
        command = [
            *(*program, "--host", "127.0.0.1"),
            *("--seal-file", folder / "bundle.json", "--state-folder", folder),
            *("--termination-file", self.termination_file, "--identity-folder", folder),
            *("--port", str(port), "--control-port", str(control_port)),
        ]
        env = give_identity(folder) | (env or {})
        super().__init__(command, port, folder / "log", env)

    @contextlib.asynccontextmanager
    async def control(self):
        async with aiohttp.ClientSession() as session:

            async def connect():
                assert self.process.poll() is None, self.log.read_text()
                with contextlib.suppress(aiohttp.ClientConnectorError):
                    return await session.ws_connect(self.control_url, ssl=OURS.tls)

            async with await eventually(connect) as websocket:
                operator = Operator(self, websocket)
                await operator.until(lambda report: True)
                yield operator


class Operator:
    def __init__(self, pod, websocket):
        self.pod = pod
        self.websocket = websocket
        self.reports = []

    @property
    def last(self):
        return self.reports[-1]

    async def direct(self, rung, grant=ON, **fields):
        self.pod.sequence += 1
        seen = Seen(boot_id=self.last.boot_id, disable_count=self.last.disable_count)
        pod = self.pod
        usual = {
            "term": pod.term,
            "sequence": pod.sequence,
            "release_id": pod.release_id,
            "seen": seen,
        }
        await self.websocket.send_json(
            Directive(rung=rung, grant=grant, **usual | fields).to_json()
        )

    async def until(self, condition):
        async with asyncio.timeout(PATIENCE):
            while True:
                self.reports.append(Report.model_validate(await self.websocket.receive_json()))
                if condition(self.last):
                    return self.last

    async def reach(self, rung=Rung.ENABLED, grant=ON, **fields):
        """A new trial's name comes back only once the engine has taken this directive."""
        grant = grant.replace(trial=grant.trial or f"trial-{self.pod.sequence}")
        await self.direct(rung, grant, **fields)
        return await self.until(lambda it: it.rung is rung and it.meter.trial == grant.trial)

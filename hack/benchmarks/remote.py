"""A remote drafter beside a colocated one, and under faults.

    python -m hack.benchmarks.remote [placements] [faults]

Every server is a real `specrelease serve` with one thread: the targets on one core, where they
take turns, and the drafters on another. Each speed is a ratio to K=0, turn by turn.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import aiohttp

from hack.support.scraping import scrape
from specrelease_evidence.evaluation.client import event_data

HOST = "127.0.0.1"
DEADLINE_SECONDS = 0.25
PATIENCE_SECONDS = 120
FAULTS = ("pause", "slow", "partition", "kill")
REASON = "DrafterOverloaded"
PROMPTS = (
    "def fibonacci(n):\n",
    "The three primary colours are",
    "To make a cup of tea, first",
    "The days of the week are Monday,",
)


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


async def until(probe):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not await probe():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


class Server:
    def __init__(self, flags, core, key, folder):
        port = free_port()
        self.url, self._log = f"http://{HOST}:{port}", folder / f"{port}.log"
        program = Path(sys.executable).with_name("specrelease")
        self._command, self._core = [program, "serve", f"--port={port}", *flags], core
        self._env = os.environ | {"SPECRELEASE_THREADS": "1", "SPECRELEASE_DRAFTER_KEY": key}
        self.longest_gap = 0.0
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, env=self._env, stdout=log, stderr=log)

    def pin(self):
        """Once it has started, which is quicker on all cores."""
        pid = self.process.pid
        for process in (pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            for thread in Path(f"/proc/{process}/task").iterdir():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), {self._core})

    def kill(self):
        self.process.kill()
        self.process.wait()

    async def is_ready(self):
        if self.process.poll() is not None:
            raise RuntimeError(self._log.read_text())
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", f"{self.url}/health") as response:
                return response.ok

    async def metric(self, name, **labels):
        return await scrape(self.url, name, **labels)

    async def complete(self, number, tokens):
        """Odd numbers sample, and even ones are greedy."""
        body = {"prompt": PROMPTS[number % len(PROMPTS)], "max_tokens": tokens, "stream": True}
        body |= {"seed": number, "temperature": 0.7 * (number % 2), "ignore_eos": True}
        text, last = "", None
        async with aiohttp.request("POST", f"{self.url}/v1/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if (data := event_data(line)).startswith(b"{"):
                    text += json.loads(data)["choices"][0]["text"]
                    now = time.monotonic()
                    self.longest_gap, last = max(self.longest_gap, now - (last or now)), now
        return text

    async def turn(self, numbers, tokens):
        started = time.monotonic()
        texts = await asyncio.gather(*(self.complete(it, tokens) for it in numbers))
        return texts, time.monotonic() - started


class Relay:
    """The network between a target and its drafter."""

    def __init__(self, port):
        self.delay = 0.0
        self.whole = asyncio.Event()
        self.whole.set()
        self._port = port

    async def serve(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(HOST, self._port)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await asyncio.sleep(self.delay)
                await self.whole.wait()
                writer.write(data)


@dataclass
class Rig:
    target: str
    draft: str
    depth: int
    folder: Path
    deadline: float = DEADLINE_SECONDS
    key: str = field(default_factory=secrets.token_hex)
    servers: list = field(default_factory=list)

    def serve(self, *flags, is_drafter=False):
        core = sorted(os.sched_getaffinity(0))[-1 if is_drafter else 0]
        usual = [f"--target={self.target}", "--audit-percent=0", "--max-context=512"]
        self.servers.append(Server([*usual, *flags], core, self.key, self.folder))
        return self.servers[-1]

    def speculating(self, *flags, **more):
        draft = f"--proposer={self.draft}", "--quantize-draft", f"--depth={self.depth}"
        return self.serve(*draft, *flags, **more)

    def remote(self, port, coordination, *flags, **more):
        link = f"--drafter={HOST}:{port}", f"--drafter-deadline={self.deadline}"
        return self.speculating(*link, f"--coordination={coordination}", *flags, **more)

    async def ready(self):
        for server in self.servers:
            await until(server.is_ready)
            server.pin()

    def close(self):
        while self.servers:
            self.servers.pop().kill()


async def placements(rig, turns, tokens):
    rig.deadline = 10  # A busy neighbour must not suspend one of the contestants.
    ports = {name: free_port() for name in ("ordinary", "parallel", "auto")}
    for name, port in ports.items():
        rig.remote(port, name, "--as-drafter", is_drafter=True)
    servers = {"K=0": rig.serve(), "colocated": rig.speculating()}
    await rig.ready()
    servers |= {name: rig.remote(port, name) for name, port in ports.items()}
    await rig.ready()
    for server in servers.values():
        await server.turn([0], 4)
    for clients in (1, 4):
        seconds, same = {name: [] for name in servers}, True
        for turn in range(turns if clients == 1 else max(turns // 2, 1)):
            names, texts = list(servers), {}
            for name in names[::-1] if turn % 2 else names:
                numbers = range(turn * clients, (turn + 1) * clients)
                texts[name], took = await servers[name].turn(numbers, tokens)
                seconds[name].append(took)
            same &= all(it == texts["K=0"] for it in texts.values())
        for name, server in servers.items():
            ratios = [a / b for a, b in zip(seconds["K=0"], seconds[name], strict=True)]
            row = {"placement": name, "clients": clients, "same": same}
            row["tokens/s"] = len(ratios) * clients * tokens / sum(seconds[name])
            row["speed"] = sum(seconds["K=0"]) / sum(seconds[name])
            row |= {"least": min(ratios), "most": max(ratios)}
            if name in ports:
                row["r"] = await server.metric("remote_invalidation_ratio")
                row["r*"] = await server.metric("remote_critical_invalidation_ratio")
                parallel = await server.metric("remote_rounds_total", coordination="parallel")
                row["parallel share"] = parallel / await server.metric("remote_rounds_total")
            yield row


@contextlib.contextmanager
def injected(fault, drafter, relay):
    match fault:
        case "kill":
            drafter.kill()
            yield
            drafter.start()
        case "pause":
            drafter.process.send_signal(signal.SIGSTOP)
            yield
            drafter.process.send_signal(signal.SIGCONT)
        case "slow":
            relay.delay = 0.6 * DEADLINE_SECONDS  # Each way.
            yield
            relay.delay = 0.0
        case "partition":
            relay.whole.clear()
            yield
            relay.whole.set()


async def faults(rig, turns, tokens, kinds=FAULTS):
    triggers = rig.folder / "triggers.json"
    triggers.write_text(json.dumps({"recovery": {"backoffSeconds": 0.5, "maxBackoffSeconds": 0.5}}))
    relay = Relay(port := free_port())
    drafter, baseline = rig.remote(port, "auto", "--as-drafter", is_drafter=True), rig.serve()
    await until(drafter.is_ready)
    async with await asyncio.start_server(relay.serve, HOST, 0) as network:
        target = rig.remote(network.sockets[0].getsockname()[1], "auto", f"--triggers={triggers}")
        await rig.ready()
        for fault in kinds:
            injection = injected(fault, drafter, relay)
            yield {"fault": fault} | await _suffer(injection, target, baseline, turns, tokens)
        rig.close()


async def _suffer(injection, target, baseline, turns, tokens):
    """Two clients stream from before the fault until the trigger. Then the two servers race."""
    expected, _ = await baseline.turn([0, 1], tokens)
    fired, answers = asyncio.Event(), []

    async def load():
        while not fired.is_set():
            answers.append((await target.turn([0, 1], tokens))[0])

    def drafts():
        return target.metric("draft_tokens_total")

    def is_suspended():
        return target.metric("suspended", reason=REASON)

    async def is_drafting():
        return await drafts() > before

    async def is_back():
        return await target.metric("rung", rung="ENABLED")

    before, loading = await drafts(), asyncio.create_task(load())
    await until(is_drafting)
    with injection:
        started, target.longest_gap = time.monotonic(), 0.0
        await until(is_suspended)
        row = {"fired after": time.monotonic() - started}
        fired.set()
        await loading
        row["longest gap"], before, ratios = target.longest_gap, await drafts(), []
        for first in itertools.islice(itertools.cycle((1, -1)), turns):
            took = {it: await it.turn([0, 1], tokens) for it in (baseline, target)[::first]}
            answers.append(took[target][0])
            ratios.append(took[baseline][1] / took[target][1])
        row["held"] = bool(await is_suspended()) and not await is_drafting()
    await until(is_back)
    answers.append((await target.turn([0, 1], tokens))[0])
    row |= {"same": all(it == expected for it in answers), "drafts again": await is_drafting()}
    return row | {"speed": median(ratios), "least": min(ratios), "most": max(ratios)}


async def main():
    parts = {"placements": (placements, 8, 64), "faults": (faults, 21, 12)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=" or ".join(parts))
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--turns", type=int)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    is_sound = True
    for part, turns, tokens in map(parts.get, arguments.parts or parts):
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(arguments.target, arguments.draft, arguments.depth, Path(folder))
            with contextlib.closing(rig):
                async for row in part(rig, arguments.turns or turns, tokens):
                    cells = (round(it, 3) if type(it) is float else it for it in row.values())
                    print(json.dumps(dict(zip(row, cells, strict=True))), flush=True)
                    is_sound &= all(it is not False for it in row.values())
    sys.exit(0 if is_sound else "output differed, or a pod was not held down or did not come back")


if __name__ == "__main__":
    asyncio.run(main())

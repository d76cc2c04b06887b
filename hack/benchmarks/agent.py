"""What the agent costs a busy pod: a mock engine steps at a set rate, with the agent and without.

Each step gives every stream an event, in a write of its own, and the event holds its time. The mock
and its clients speak just enough HTTP, so that they fit on the core that the agent leaves.
"""

import asyncio
import json
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

from specrelease_api import pod
from specrelease_api.certificates import derive_identity

STREAMS, SECONDS, RATES = 256, 8, (9_000, 18_000, 54_000)
PORT = 18000
EVENT = (
    b'data: {"id":"cmpl-8d2c1f","object":"text_completion","created":%020d,"model":"m",'
    b'"choices":[{"index":0,"text":" a","logprobs":null,"finish_reason":null}],"usage":null}\n\n'
)
MADE_AT = re.compile(rb'"created":(\d{20})')
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
REQUEST = b'POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 15\r\n\r\n{"stream":true}'
BUNDLE = {"target": {"model": "m"}, "proposer": {"method": "none"}, "runtime": {"engine": "vllm"}}
streams = []


class Engine(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if data.startswith(b"POST"):
            self.transport.write(HEAD)
            streams.append(self.transport)
        elif data.startswith(b"GET"):
            self.transport.write(HEAD + END)


class Client(asyncio.Protocol):
    def __init__(self):
        self.chunks, self.delays, self.ended = [], [], asyncio.Event()

    def data_received(self, data):
        self.chunks.append(data)
        if oldest := MADE_AT.search(data):
            self.delays.append((time.monotonic_ns() - int(oldest[1])) / 1e6)
        if (b"\n" + data).endswith(b"\n" + END):
            self.ended.set()


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


async def run(port, rate, pid):
    """Events delivered a second, their delay at p99, and the agent's share of a core."""
    connect, steps = asyncio.get_running_loop().create_connection, SECONDS * rate // STREAMS
    clients = [await connect(Client, "127.0.0.1", port) for _ in range(STREAMS)]
    for transport, _ in clients:
        transport.write(REQUEST)
    while len(streams) < STREAMS:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    started, before = time.monotonic(), cpu_seconds(pid)
    for step in range(steps):
        await asyncio.sleep(started + step * STREAMS / rate - time.monotonic())
        event = EVENT % time.monotonic_ns()
        for stream in streams:
            stream.write(b"%x\r\n%b\r\n" % (len(event), event))
    while streams:
        streams.pop().write(END)
    for transport, client in clients:
        await client.ended.wait()
        transport.close()
    seconds, used = time.monotonic() - started, cpu_seconds(pid) - before
    assert all(len(MADE_AT.findall(b"".join(it.chunks))) == steps for _, it in clients)
    tail = statistics.quantiles((delay for _, it in clients for delay in it.delays), n=100)[-1]
    return steps * STREAMS / seconds, tail, used / seconds


async def measure(session, pid):
    for _ in range(300):
        try:
            await session.get("/health")
            break
        except aiohttp.ClientError:
            await asyncio.sleep(0.2)
    print("events a second  relayed  of direct  p99 delay  direct  agent's core")
    for rate in RATES:
        direct, least, _ = await run(pod.ENGINE_PORT, rate, pid)
        relayed, tail, share = await run(PORT, rate, pid)
        delays = f"{tail:8.1f} ms{least:5.1f} ms"
        print(f"{rate:15}{relayed:9.0f}{relayed / direct:11.2f}{delays}{share:14.0%}", flush=True)
    print(f"{resident_bytes(pid) >> 20} MiB")


async def main(seal, folder):
    identity = derive_identity(os.urandom(32), "pod")  # No operator dials it.
    (folder / pod.CERTIFICATE_FILE).write_text(identity.certificate)
    (folder / pod.KEY_FILE).write_text(identity.key)
    (folder / pod.SPECIAL_TOKENS_FILE).write_text('["<|im_start|>", "<|im_end|>"]')
    loop = asyncio.get_running_loop()
    engine = await loop.create_server(Engine, pod.ENGINE_HOST, pod.ENGINE_PORT, backlog=STREAMS)
    agent = await asyncio.create_subprocess_exec(
        *(sys.executable, *pod.AGENT_COMMAND[1:], f"--seal-file={seal}", "--host=127.0.0.1"),
        *(f"--port={PORT}", f"--control-port={PORT + 1}", f"--kubelet-port={PORT + 2}"),
        *(f"--identity-folder={folder}", f"--state-folder={folder}"),
        env=os.environ | {pod.OPERATOR_VARIABLE: identity.certificate},
    )
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{PORT}") as session:
            await measure(session, agent.pid)
    finally:
        agent.kill()
        await agent.wait()
        engine.close()


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile("w") as file, tempfile.TemporaryDirectory() as folder:
        print(json.dumps(BUNDLE), file=file, flush=True)
        uvloop.run(main(file.name, Path(folder)))

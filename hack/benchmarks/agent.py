"""What the agent costs: its CPU time for each event that it relays from a mock engine."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import aiohttp
from aiohttp import web

from specrelease_api import pod
from specrelease_api.certificates import derive_identity

STREAMS, EVENTS, EVENT_SECONDS = 64, 400, 0.02
PORT = 18000
EVENT = b'data: {"id":"cmpl-1","object":"text_completion","choices":[{"index":0,"text":" a"}]}\n\n'
BUNDLE = {"target": {"model": "m"}, "proposer": {"method": "none"}, "runtime": {"engine": "vllm"}}


async def engine(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(EVENTS if request.method == "POST" else 0):
        await response.write(EVENT)
        await asyncio.sleep(EVENT_SECONDS)
    return response


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


async def measure(session, pid):
    async def stream():
        async with session.post("/v1/completions", json={"stream": True}) as reply:
            assert await reply.read() == EVENT * EVENTS

    for _ in range(300):
        try:
            await session.get("/health")
            break
        except aiohttp.ClientError:
            await asyncio.sleep(0.2)
    before = cpu_seconds(pid)
    await asyncio.gather(*(stream() for _ in range(STREAMS)))
    each = (cpu_seconds(pid) - before) / (STREAMS * EVENTS)
    print(f"{1e6 * each:.0f} µs for each event, {resident_bytes(pid) >> 20} MiB")


async def main(seal, folder):
    identity = derive_identity(os.urandom(32), "pod")  # No operator dials it.
    (folder / pod.CERTIFICATE_FILE).write_text(identity.certificate)
    (folder / pod.KEY_FILE).write_text(identity.key)
    (folder / pod.SPECIAL_TOKENS_FILE).write_text('["<|im_start|>", "<|im_end|>"]')
    runner = web.ServerRunner(web.Server(engine))
    await runner.setup()
    await web.TCPSite(runner, pod.ENGINE_HOST, pod.ENGINE_PORT).start()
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
        await runner.cleanup()


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile("w") as file, tempfile.TemporaryDirectory() as folder:
        print(json.dumps(BUNDLE), file=file, flush=True)
        asyncio.run(main(file.name, Path(folder)))

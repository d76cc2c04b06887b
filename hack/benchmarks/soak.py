"""The server's memory after a usual number of requests, and after ten times as many. Linux only.

    python -m hack.benchmarks.soak questions.jsonl

The file is Spec-Bench's: JSON Lines, each with a list of `turns`. No two prompts are alike, so
the prefix cache keeps turning over. Requests are whole and streamed, some of them abandoned and
some refused. The exit status says if memory stayed within 5%, with every page free at the end.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

CLIENTS = 8
MOST_GROWTH = 1.05


def body_of(number, questions):
    question = f"{number}. {questions[number % len(questions)][:80]}"
    return {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": 8,
        "seed": number,
        "temperature": (0, 0.8, 1.0, -1)[3 if number % 25 == 0 else number % 3],
        "stream": number % 2 == 0,
        "logprobs": number % 5 == 0,
        "stop": ["\n\n"] if number % 7 == 0 else None,
    }


async def send(session, numbers, questions):
    for number in numbers:
        body = body_of(number, questions)
        async with session.post("/v1/chat/completions", json=body) as response:
            if response.status != (400 if body["temperature"] < 0 else 200):
                sys.exit(f"request {number} got {response.status}: {await response.text()}")
            abandoned = number % 6 == 0
            await (response.content.readline() if abandoned else response.read())


async def settled_metrics(session):
    """Once every page is free, or after ten seconds."""
    for _ in range(50):
        await asyncio.sleep(0.2)
        async with session.get("/metrics") as response:
            metrics = {
                (sample.name.removeprefix("specrelease_"), *sample.labels.values()): sample.value
                for family in text_string_to_metric_families(await response.text())
                for sample in family.samples
            }
        if not metrics["kv_pages", "used"]:
            break
    return metrics


def resident_mib(pid):
    """Without mapped libraries, whose pages the system may drop and so hide a leak."""
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return int(status["RssAnon"].split()[0]) / 1024


def both_processes(pid):
    engine = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]
    return resident_mib(pid), resident_mib(engine)


async def wait_for_health(session, server):
    while server.poll() is None:
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with session.get("/health") as response:
                if response.ok:
                    return
        await asyncio.sleep(0.2)
    sys.exit("the server did not start")


async def soak(server, port, questions, usual):
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        await wait_for_health(session, server)
        totals, sent = [], 0
        for count in (usual, 5 * usual, 10 * usual):
            numbers, sent = iter(range(sent, count)), count
            await asyncio.gather(*(send(session, numbers, questions) for _ in range(CLIENTS)))
            metrics = await settled_metrics(session)
            front, engine = both_processes(server.pid)
            totals.append(front + engine)
            print(
                f"{count} requests: front {front:.1f} MiB, engine {engine:.1f} MiB, "
                f"{metrics['kv_pages', 'used']:.0f} pages in use",
                flush=True,
            )
    shown = ("requests_total", "draft_tokens_total", "audits_total", "failure_epoch")
    for key, value in metrics.items():
        if key[0] in shown:
            print(*key, f"{value:.0f}")
    print(f"growth: {totals[-1] / totals[0]:.3f}")
    sound = not metrics["kv_pages", "used"] and not metrics["failure_epoch",]
    return sound and totals[-1] <= MOST_GROWTH * totals[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--proposer", default="ngram")
    parser.add_argument("--requests", type=int, default=200, help="the usual number")
    arguments = parser.parse_args()
    lines = arguments.prompts.read_text(encoding="utf-8").splitlines()
    questions = [json.loads(line)["turns"][0] for line in lines if line.strip()]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-c", "from specrelease_cli.main import app; app()", "serve"),
        *("--target", arguments.target, "--proposer", arguments.proposer, "--depth", "4"),
        *("--audit-percent", "10", "--port", str(port)),
    ]
    with subprocess.Popen(command) as server:
        try:
            steady = asyncio.run(soak(server, port, questions, arguments.requests))
        finally:
            server.terminate()
    sys.exit(not steady)


if __name__ == "__main__":
    main()

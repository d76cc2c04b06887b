"""What only a real server shows: the time outside its forward passes, and its memory."""

import contextlib
import http.client
import json
import mmap
import os
import signal
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from hack.support.vllm import free_port
from specrelease_evidence.evaluation.client import event_data
from specrelease_runtime.model.checkpoint import Checkpoint
from specrelease_sandbox import linux

_PATIENCE = 600


@dataclass(frozen=True)
class Served:
    rounds: int
    seconds: float
    """From the end of each prompt's reading to the end of its reply."""
    between_forwards: float
    """The part of that in which the engine was in no forward pass."""
    front_seconds: float
    """Processor time of the HTTP process in the same span, which runs beside the engine."""
    engine_bytes: int
    front_bytes: int
    positions: int
    """How many tokens the KV cache has held."""


def serve(folder, questions, most):
    """Stream a greedy reply to each question in turn."""
    with tempfile.NamedTemporaryFile() as log, _server(folder, log.name) as (pid, port, _):
        (engine,) = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        rounds = seconds = inside = front = positions = 0
        for question in questions:
            body = {"messages": [{"role": "user", "content": question}], "max_tokens": most}
            chunks = stream(port, "/v1/chat/completions", body)
            next(chunks)
            started, used = time.perf_counter(), _processor_seconds(pid)
            *_, usage = chunks
            front += _processor_seconds(pid) - used
            positions += json.loads(usage)["usage"]["total_tokens"]
            spans = list(struct.iter_unpack("dd", log.read()))
            rounds += sum(end > started for _, end in spans)
            seconds += spans[-1][1] - started
            inside += sum(max(end - max(start, started), 0) for start, end in spans)
        memory = _resident(engine), _resident(pid)
        return Served(rounds, seconds, seconds - inside, front, *memory, positions)


def weights_and_kv(folder, positions):
    """The bytes of the checkpoint, and of float32 keys and values for so many positions."""
    config = Checkpoint(folder).config
    kv = positions * 2 * config.layers * config.kv_heads * config.head_dim * 4
    return kv + sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def bare_bytes():
    """The resident memory of an interpreter that has imported torch."""
    script = "import torch; print(open('/proc/self/statm').read().split()[1])"
    return int(subprocess.check_output([sys.executable, "-c", script])) * mmap.PAGESIZE


def command_for(folder):
    # An audit is a forward pass outside any round.
    program = Path(sys.executable).with_name("specrelease")
    return [program, "serve", "--target", folder, "--audit-percent", "0"]


def _server(folder, log):
    path = filter(None, [str(Path(__file__).with_name("probe")), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "FORWARD_LOG": log}
    return listening(command_for(folder), env)


@contextlib.contextmanager
def listening(command, env):
    """Its process ID, its port and its log so far, once it is healthy."""
    port = free_port()
    words = [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryDirectory() as home, (path := Path(home, "log")).open("wb") as log:
        process = subprocess.Popen(
            words,
            env=env,
            cwd=home,
            stdout=log,
            stderr=log,
            process_group=0,
            preexec_fn=linux.die_with_parent,
        )
        try:
            deadline = time.monotonic() + _PATIENCE
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{_text(path)[-3000:]}")
                time.sleep(0.1)
            yield process.pid, port, _text(path)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _text(path):
    return path.read_text(errors="replace")


def _connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE))


def _is_healthy(port):
    with contextlib.suppress(ConnectionError), _connect(port) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def stream(port, path, body):
    body = body | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    with _connect(port) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        if (response := connection.getresponse()).status != 200:
            raise RuntimeError(f"the server answered {response.status}: {response.read()}")
        yield from (data for data in map(event_data, response) if data.startswith(b"{"))


def _processor_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def _resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE

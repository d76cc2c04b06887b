"""`specrelease serve` as a process, and the official client."""

import contextlib
import sys

import openai

from tests.runtime.pods import Server, free_ports

CLI = (sys.executable, "-c", "from specrelease_cli.main import app; app()", "serve")
KEY = "a key for tests"
CHAT = [{"role": "user", "content": "Hello"}]


@contextlib.contextmanager
def serving(folder, *flags):
    (port,) = free_ports(1)
    command = [*CLI, "--port", str(port), "--served-model-name", "tiny", *map(str, flags)]
    with Server(command, port, folder / "log") as server:
        yield server


async def is_idle(server):
    return not await server.metric("open_streams") + await server.metric("kv_pages", state="used")


def client_of(server, key=KEY):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)

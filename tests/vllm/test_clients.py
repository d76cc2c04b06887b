"""vLLM's own clients against our server."""

import json
import subprocess

import pytest

from hack.support.tiny import write_checkpoint
from hack.support.vllm import environment
from specrelease_runtime.server.options import ChatOptions, CompletionOptions
from tests.runtime.server.test_routes import serving

DEFAULTS = """
import sys
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest as Chat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest as Completion
for request in (Chat(messages=[{"role": "user", "content": "x"}]), Completion(prompt="x")):
    print(request.model_dump_json(), file=open(sys.argv[1], "a"))
"""


def test_a_request_with_every_default_of_vllm_s_spelt_out_is_taken(vllm, tmp_path):
    subprocess.run(
        [vllm / "python", "-c", DEFAULTS, tmp_path / "out"], env=environment(), check=True
    )
    bodies = (tmp_path / "out").read_bytes().splitlines()
    for kind, body in zip((ChatOptions, CompletionOptions), bodies, strict=True):
        assert len(json.loads(body)) > 40
        assert kind.parse(body).sampling().temperature == 1


@pytest.mark.parametrize(
    ("backend", "path"), [("openai", "completions"), ("openai-chat", "chat/completions")]
)
async def test_vllm_bench_serve_completes_every_request(vllm, tmp_path, backend, path):
    folder = write_checkpoint(tmp_path / "model")
    with serving(tmp_path, "--target", folder, "--proposer", "ngram") as server:
        await server.ready()
        command = [
            *(vllm / "vllm", "bench", "serve", "--base-url", server.url, "--model", folder),
            *("--backend", backend, "--endpoint", f"/v1/{path}", "--num-prompts", "8"),
            *("--random-input-len", "32", "--random-output-len", "16", "--ignore-eos"),
            *("--save-result", "--result-filename", "result.json"),
        ]
        subprocess.run(command, env=environment(), cwd=tmp_path, check=True)  # noqa: ASYNC221
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (8, 8 * 16)

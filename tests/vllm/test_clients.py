"""The clients of vLLM's project against our server."""

import json
import subprocess
import sys
import sysconfig

import pytest

from hack.support.tiny import write_checkpoint
from hack.support.vllm import environment
from specrelease_runtime.server.options import ChatOptions, CompletionOptions
from specrelease_sandbox import programs
from tests.runtime.server.served import serving

GUIDELLM = "guidellm==0.8.1"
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


@pytest.fixture(scope="session")
def guidellm():
    """In an environment of its own, which borrows torch and the rest from ours."""

    def install(prefix):
        subprocess.run(
            [sys.executable, "-m", "venv", "--clear", "--without-pip", prefix], check=True
        )
        packages = next(prefix.glob("lib/*/site-packages"))
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([prefix / "bin/python", "-m", "pip", "install", "-q", GUIDELLM], check=True)

    return programs.once(programs.folder((GUIDELLM, sys.prefix)), install) / "guidellm"


@pytest.mark.parametrize("path", ["completions", "chat/completions"])
async def test_guidellm_completes_every_request(guidellm, tmp_path, path):
    folder = write_checkpoint(tmp_path / "model")
    with serving(tmp_path, "--target", folder, "--proposer", "ngram") as server:
        await server.ready()
        command = [
            *(guidellm, "run", "--disable-progress", "--profile", "kind=concurrent,streams=2"),
            *("--backend", f"kind=openai_http,target={server.url},request_format=/v1/{path}"),
            *("--tokenizer", f"kind=huggingface_auto,model={folder}"),
            *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
            *("--constraint", "kind=max_requests,count=8"),
            *("--output", "kind=json,path=result.json"),
        ]
        subprocess.run(command, cwd=tmp_path, check=True)  # noqa: ASYNC221
    (benchmark,) = json.loads((tmp_path / "result.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [it["output_tokens"] for it in requests["successful"]] == [16] * 8

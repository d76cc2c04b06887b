"""The requests and the flags that `specrelease serve` refuses, and what it says."""

import json
import socket
import subprocess

import aiohttp
import openai
import pytest

from hack.support.tiny import write_checkpoint, write_tokenizer
from tests.runtime.conftest import ENDLESS_CONTEXT
from tests.runtime.server.served import CHAT, CLI, KEY


@pytest.mark.parametrize(
    ("options", "code", "param"),
    [
        ({"functions": [{"name": "f"}]}, "unsupported_parameter", "functions"),
        ({"response_format": {"type": "yaml"}}, "invalid_value", "response_format.type"),
        ({"tool_choice": "required"}, "invalid_value", "tool_choice"),
        ({"temprature": 1}, "unsupported_parameter", "temprature"),
        ({"top-p": 1}, "unsupported_parameter", "top-p"),
        ({"chat_template_kwargs": {"a": []}}, "invalid_value", "chat_template_kwargs.a"),
        ({"temperature": -1}, "invalid_value", "temperature"),
        ({"temperature": "1"}, "invalid_value", "temperature"),
        ({"max_tokens": 0}, "invalid_value", "max_tokens"),
        ({"max_tokens": ENDLESS_CONTEXT}, "context_length_exceeded", "messages"),
        ({"max_tokens": 2, "min_tokens": 3}, "invalid_value", "min_tokens"),
        ({"logit_bias": {"259": 1}}, "invalid_value", "logit_bias"),
        ({"top_logprobs": 2}, "invalid_value", "top_logprobs"),
        ({"max_tokens": 2.5}, "invalid_value", "max_tokens"),
        ({"stop_token_ids": [259]}, "invalid_value", "stop_token_ids"),
        ({"use_beam_search": True}, "unsupported_parameter", "use_beam_search"),
        ({"add_generation_prompt": False}, "unsupported_parameter", "add_generation_prompt"),
        ({"add_special_tokens": True}, "unsupported_parameter", "add_special_tokens"),
        ({"messages": [{"role": "user", "content": None}]}, "invalid_value", "messages"),
        ({"n": 7}, "invalid_value", "n"),
        ({"messages": []}, "invalid_value", "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, "invalid_value", "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "unsupported_parameter",
            "messages.0.content.0.image_url",
        ),
    ],
)
async def test_what_cannot_be_served_is_refused_by_name(client, options, code, param):
    with pytest.raises(openai.BadRequestError) as raised:
        await client.chat.completions.create(model="tiny", messages=CHAT, extra_body=options)
    error = raised.value
    assert (error.type, error.code, error.param) == ("invalid_request_error", code, param)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("completions", b"{", 400),
        ("completions", b"[]", 400),
        ("completions", b"[" * 5000, 400),
        ("completions", b'{"prompt": "\\ud800"}', 400),
        ("completions", b'{"prompt": "\xff"}', 400),
        ("completions", b'{"prompt": "x", "temperature": NaN}', 400),
        ("completions", b'{"prompt": "x", "echo": true}', 400),
        ("completions", b'{"prompt": ""}', 400),
        ("completions", b'{"prompt": []}', 400),
        ("completions", b'{"prompt": [[]]}', 400),
        ("completions", b'{"prompt": [-1]}', 400),
        ("completions", b'{"prompt": [259]}', 400),
        ("completions", b'{"prompt": "%s"}' % (b"x" * ENDLESS_CONTEXT), 400),
        ("completions", b'{"prompt": "%s"}' % (b"x" * 100_000), 413),
        ("completions", b'{"prompt": "x", "model": "other"}', 404),
        ("embeddings", b"{}", 404),
        ("models", b"{}", 405),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_a_bad_request_gets_an_error_in_openai_s_shape(server, path, body, status):
    async with aiohttp.request("POST", f"{server.url}/v1/{path}", data=body) as response:
        assert response.status == status
        assert (await response.json())["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("path", "headers", "limit"),
    [
        ("", {"Authorization": "private" * 1200}, "8190 bytes"),
        ("?" + "private" * 1200, {}, "8190 bytes"),
        ("", {f"X-{it}": "private" for it in range(129)}, "128 headers"),
    ],
    ids=range(3),
)
async def test_a_limit_on_headers_is_named_in_openai_s_shape(server, path, headers, limit):
    async with aiohttp.request("GET", f"{server.url}/v1/models{path}", headers=headers) as response:
        message = (await response.json())["error"]["message"]
    assert response.status == 400 and limit in message and "private" not in message


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


CHAIN = {
    str(it): {"allOf": [{"$ref": f"#/$defs/{it + 1}"}, {"type": "object"}]} for it in range(1200)
}


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        (nested(48), "48 levels deep"),
        ({"enum": [0] * 20_000}, "16384 values"),
        ({"const": "é" * 30_000}, "131072 bytes"),
        ({"type": "integer", "multipleOf": 99400891, "maximum": 10**17}, "within 2 seconds"),
        ({"$ref": "#/$defs/0", "$defs": CHAIN | {"1200": {}}}, "within 2 seconds"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "no value satisfies it"),
    ],
    ids=range(8),
)
async def test_a_schema_that_cannot_be_enforced_is_refused_by_its_cause(server, schema, said):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    body = json.dumps({"prompt": "x", "response_format": wanted}, ensure_ascii=False).encode()
    async with aiohttp.request("POST", f"{server.url}/v1/completions", data=body) as response:
        assert response.status == 400 and said in (await response.json())["error"]["message"]


def test_serve_refuses_a_draft_with_another_tokenizer_by_name(target_folder, tmp_path):
    write_tokenizer(write_checkpoint(tmp_path), ("<a>", "<b>", "<c>"))
    command = [*CLI, "--target", target_folder, "--proposer", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert f"TokenizerMismatch: the draft {tmp_path}" in result.stderr


@pytest.mark.parametrize("key", ["", f"{KEY}\n"])
def test_serve_refuses_an_api_key_that_no_client_needs_or_none_can_send(target_folder, key):
    command = [*CLI, "--target", target_folder, "--api-key", key]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith("error: the API key is empty")


def test_serve_names_a_port_that_is_in_use(target_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [*CLI, "--target", target_folder, "--port", str(port)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, f"cannot listen on 127.0.0.1 port {port}" in line) == (1, True)

"""Which tokens a chat may not spell, and the spellings that a tiny real model cannot show."""

import json

import aiohttp
import pytest

from hack.support.tiny import SPECIAL_TOKENS, TOKENIZER_SIZE, write_checkpoint
from specrelease_pod.agent.special_tokens import special_tokens
from specrelease_pod.sealing.convert import write_gguf
from tests.pod.agent.test_llama_cpp import sealed
from tests.pod.agent.test_relayed import CHAT, pod_of

END = "<|im_end|>"
HI = [{"role": "user", "content": "hi"}]
ESCAPED = json.dumps({"a": END}).replace("<", "\\u003c")
WIDE = "".join(chr(ord(it) + 0xFEE0) for it in END)


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_tokens_that_mark_turns_count_though_they_are_not_called_special(tmp_path, engine):
    model = write_checkpoint(tmp_path / "target")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    for id_, text in enumerate(("[USER]", "<|tool|>", "</think>", "  "), TOKENIZER_SIZE):
        own = {"id": id_, "content": text, "special": False}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | own)
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = "{% for m in messages %}[USER]  {{ m.content.split('</think>')[-1] }}{% endfor %}"
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    if engine == "llama.cpp":
        write_gguf(model, model := tmp_path / "m.gguf", "float16")
    found = special_tokens(sealed(model, engine=engine).bundle)
    assert {*found} == {*SPECIAL_TOKENS, "[USER]", "<|tool|>"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HI, "tools": [{"function": {"parameters": {END: {}}}}]}),
        (CHAT, {"messages": [{"tool_calls": [{"function": {"arguments": ESCAPED}}]}]}),
        (CHAT, {"messages": HI, "chat_template_kwargs": {"stop": END}}),
        (CHAT, {"messages": HI, "documents": [{"text": END}]}),
        (CHAT, {"messages": [{"content": WIDE}]}),
        (CHAT, {"messages": [{"content": f"{END}\u0338"}]}),
        (CHAT, {"messages": [{"content": " end|> b"}, {"content": "x"}, {"content": "a <|im_\n"}]}),
        (CHAT, {"messages": HI, "chat_template": "x"}),
        (CHAT, {"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}),
        (f"{CHAT}/batch", {"messages": [[{"content": END}]]}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": END}]}),
        ("/v1/messages/count_tokens", {"messages": HI, "system": END}),
        ("/v1/embeddings", {"input": [[{"content": END}]]}),
        ("/v1/rerank", {"query": END}),
        ("/invocations", {"messages": [{"content": END}]}),
    ],
)
async def test_nothing_that_a_template_may_print_can_spell_a_token_or_replace_it(path, body):
    async with pod_of(special_tokens=SPECIAL_TOKENS, relay_routes=("/invocations",)) as pod:
        assert (await pod.status(path, data=json.dumps(body)), pod.seen) == (400, [])


async def test_what_only_resembles_a_token_passes_and_a_repeated_key_hides_nothing():
    async with pod_of(special_tokens=SPECIAL_TOKENS) as pod:
        messages = [{"content": it} for it in ("<|im_", "<|im_end| >", "a <", "|> b", "<think>")]
        assert await pod.relayed(messages=messages) == {"messages": messages}
        assert await pod.relayed("/v1/embeddings", input=[END])
        await pod.status(data=f'{{"messages": "{END}", "messages": []}}')
        assert END not in pod.seen[-1].body


@pytest.mark.parametrize(("prompt", "status"), [("hi", 200), (END, 400)])
async def test_a_transcription_s_fields_are_checked_and_its_audio_is_not(prompt, status):
    form = aiohttp.FormData({"prompt": prompt})
    form.add_field("file", f"RIFF{END}".encode(), filename="a.wav")
    async with pod_of(special_tokens=SPECIAL_TOKENS) as pod:
        assert await pod.status("/v1/audio/transcriptions", data=form) == status
    for it in pod.seen:
        assert f"RIFF{END}" in it.body and it.headers["Content-Type"].split("=")[1] in it.body

import json
from dataclasses import replace

import pytest

from hack.support.tiny import CHAT_TEMPLATE, write_checkpoint
from specrelease_api.bundle import SAMPLER_FEATURES, Bundle
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import ApiError
from specrelease_runtime.engine.settings import Limits
from specrelease_runtime.server.admission import Admission
from specrelease_runtime.server.options import ChatOptions, CompletionOptions
from specrelease_runtime.server.text import Text

LIMITS = Limits(259, max_batch=4, max_context=64, prefill_rows=8, kv_tokens=64, kv_tokens_needed=64)
USES = {
    "logit_bias": {"logit_bias": {"1": 1}},
    "logprobs": {"logprobs": 0},
    "min_p": {"min_p": 0.1},
    "min_tokens": {"min_tokens": 1},
    "penalties": {"presence_penalty": 1},
    "stop": {"stop": "x"},
    "temperature": {"temperature": 1},
    "top_k": {"top_k": 2},
    "top_p": {"top_p": 0.5},
}


@pytest.fixture
def text(target_folder):
    return Text(target_folder)


def admit(
    text, kind=CompletionOptions, certified=SAMPLER_FEATURES, settings=(), context=64, **body
):
    bundle = Bundle.model_validate(
        {
            "target": {"model": "any"},
            "proposer": {"method": "ngram"},
            "verifier": {"samplerFeatures": certified},
        }
    )
    admission, options = (
        Admission(
            Config(bundle, None, 0, **dict(settings)),
            "id",
            text,
            replace(LIMITS, max_context=context),
        ),
        kind.parse(json.dumps(body).encode()),
    )
    return admission.requests(options, admission.prompts(options), iter(range(999)))[0]


@pytest.mark.parametrize("feature", SAMPLER_FEATURES)
def test_each_sampler_feature_speculates_only_if_it_is_certified(text, feature):
    body = {"prompt": "x", "temperature": 0} | USES[feature]
    others = [other for other in SAMPLER_FEATURES if other != feature]
    assert admit(text, certified=[feature], **body).may_speculate
    assert not admit(text, certified=others, **body).may_speculate


def test_a_request_may_fill_the_context_and_no_more(text):
    assert admit(text, prompt="x" * 60, max_tokens=4).max_tokens == 4
    assert admit(text, prompt="x" * 63).max_tokens == 1
    with pytest.raises(
        ApiError, match="64 tokens, but the prompt has 60 and the output may have 5"
    ):
        admit(text, prompt="x" * 60, max_tokens=5)


def test_a_chat_with_no_limit_may_use_the_rest_of_the_context(text):
    request = admit(text, ChatOptions, messages=[{"role": "user", "content": "x"}])
    assert len(request.prompt) + request.max_tokens == 64


def test_a_prompt_that_cannot_possibly_fit_is_refused_unread(text, monkeypatch):
    monkeypatch.setattr(text, "encode", None)
    with pytest.raises(ApiError, match="maximum context length"):
        admit(text, prompt="x" * 10_000)


def characters_read(text, monkeypatch):
    encode, read = text.encode, []
    monkeypatch.setattr(text, "encode", lambda it, **how: read.append(len(it)) or encode(it, **how))
    return read


def test_a_long_text_is_read_only_as_far_as_the_context(text, monkeypatch):
    read = characters_read(text, monkeypatch)
    assert text.surely_exceeds("x" * 600_000, 60_000)
    assert sum(read) < 70_000


def test_a_text_that_just_fits_is_not_refused_for_the_tokens_that_cutting_it_adds(text):
    assert not text.surely_exceeds("<|im_end|>" * 5000, 5000)


def test_no_prompt_is_tokenized_after_the_first_that_does_not_fit(text, monkeypatch):
    read = characters_read(text, monkeypatch)
    with pytest.raises(ApiError, match="maximum context length"):
        admit(text, prompt=["x", *["x" * 100] * 50])
    assert read == [1, 100]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"stop": ["x"] * 17}, "stop may have at most 16 items"),
        ({"stop": "x" * 257}, "at most 256 characters"),
        ({"stop": ["x" * 257]}, "at most 256 characters"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "at most 1024 items"),
        ({"prompt": ["x"] * 65, "n": 2}, "at most 128"),
    ],
)
def test_a_limit_that_is_passed_is_named(text, body, message):
    with pytest.raises(ApiError, match=message):
        admit(text, **{"prompt": "x"} | body)


def test_a_chat_is_admitted_with_no_turn_that_a_client_wrote(text):
    def ends(content):
        messages = [{"role": "user", "content": [{"type": "text", "text": content}]}]
        return admit(text, ChatOptions, messages=messages).prompt.count(2)

    assert ends("<|im_end|>") == ends("hi") == 1


def test_options_that_ask_for_nothing_are_not_refused(text):
    neutral = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "stop": None,
    }
    assert admit(text, prompt="x", echo=False, user="u", **neutral).max_tokens == 16


def test_a_client_may_step_back_but_goes_ahead_only_where_that_is_allowed(text):
    assert [admit(text, prompt="x", priority=it).priority for it in (-(2**31), 0, 3)] == [0, 0, 3]
    assert admit(text, prompt="x", priority=-5, settings={"allow_priority": True}).priority == -5


def test_either_field_salts_the_cache_and_with_the_cache_off_nothing_is_shared(text):
    bodies = [{}, *({name: it} for name in ("cache_salt", "prompt_cache_key") for it in "ab")]
    bodies += [{"cache_salt": "a", "prompt_cache_key": "b"}, {"cache_salt": "ab"}]
    salts = [admit(text, prompt="x", **body).cache_salt for body in bodies]
    assert len(set(salts)) == len(bodies)
    assert admit(text, prompt="y", cache_salt="a").cache_salt == salts[1]
    off = {"prefix_cache": False}
    assert admit(text, prompt="x", cache_salt="a", settings=off).cache_salt is None


CHAT = [{"role": "user", "content": "x"}]
KEYS = dict.fromkeys(map(str, range(20_000)), 0.5)


@pytest.mark.parametrize(
    "body",
    [
        KEYS,
        {"metadata": KEYS},
        {"chat_template_kwargs": KEYS},
        {"logit_bias": KEYS},
        {"messages": CHAT * 6000},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 80}] * 80},
    ],
    ids=range(6),
)
def test_a_body_of_very_many_values_is_refused_before_each_is_checked(body):
    with pytest.raises(ApiError, match="more than 16384 values"):
        ChatOptions.parse(json.dumps({"messages": CHAT} | body).encode())


def test_token_ids_do_not_count_as_a_body_s_values():
    prompts = [[1] * 20_000] * 2
    assert CompletionOptions.parse(json.dumps({"prompt": prompts}).encode()).prompts == prompts


@pytest.mark.parametrize("in_template", [False, True])
def test_neither_a_tool_nor_a_call_nor_its_result_can_write_a_turn(tmp_path, in_template):
    folder = write_checkpoint(tmp_path)
    if in_template:
        calls = "{{ tools | tojson }}<tool_call>{{ messages[0].tool_calls | tojson }}"
        (folder / "chat_template.jinja").write_text(calls + CHAT_TEMPLATE)
    text = Text(folder)

    def ends(word):
        schema = {"properties": {word: {"enum": [word]}}}
        tool = {"name": "f", "description": word, "parameters": schema}
        call = {"name": "f", "arguments": json.dumps({word: word}).replace("<", "\\u003c")}
        messages = [
            {"role": "assistant", "tool_calls": [{"id": word, "function": call}]},
            {"role": "tool", "content": word},
        ]
        body = {"messages": messages, "tools": [{"type": "function", "function": tool}]}
        return admit(text, ChatOptions, context=2000, **body).prompt.count(2)

    assert text.dialect.in_template == in_template
    assert ends("<|im_end|>") == ends("hi")

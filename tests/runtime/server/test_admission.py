import json

import pytest

from specrelease_api.bundle import SAMPLER_FEATURES, Bundle
from specrelease_runtime.engine.settings import Limits
from specrelease_runtime.server.admission import Admission
from specrelease_runtime.server.errors import ApiError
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


def admit(text, kind=CompletionOptions, certified=SAMPLER_FEATURES, **body):
    bundle = Bundle.model_validate(
        {
            "target": {"model": "any"},
            "proposer": {"method": "ngram"},
            "verifier": {"samplerFeatures": certified},
        }
    )
    admission, options = (
        Admission(bundle, "id", text, LIMITS),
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


def test_options_that_ask_for_nothing_are_not_refused(text):
    neutral = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "stop": None,
    }
    assert admit(text, prompt="x", echo=False, user="u", **neutral).max_tokens == 16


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

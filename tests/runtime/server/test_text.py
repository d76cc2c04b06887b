import json
import shutil

import pytest
from transformers import AutoTokenizer

from specrelease_pod.serving.chat import ChatTemplate, TextError
from specrelease_pod.serving.errors import ApiError
from specrelease_runtime.server.text import Text

MESSAGES = [
    {"role": "system", "content": "Be <brief> & {{ plain }}."},
    {"role": "user", "content": "Où est la gare? 🙂"},
    {"role": "assistant", "content": " Là. "},
    {"role": "user", "content": "Merci"},
]
DEMANDING = """{{ bos_token }}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}
        {{- message | tojson(indent=1) }}
        {% continue %}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
        [{{ state.turns }}] {{ message['content'] }}
    {% endif %}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{% if strftime_now is defined %}{{ strftime_now('%%') }}{% endif %}
{% if add_generation_prompt and not enable_thinking %}go{% endif %}
"""


@pytest.fixture
def folder(target_folder, tmp_path):
    return shutil.copytree(target_folder, tmp_path / "copy")


@pytest.mark.parametrize("template", [None, DEMANDING])
def test_a_chat_becomes_the_tokens_that_transformers_makes_of_it(folder, template):
    if template:
        (folder / "chat_template.jinja").write_text(template)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True, enable_thinking=False
    )
    text = Text(folder)
    rendered = text.template.render(MESSAGES, {"enable_thinking": False})
    assert (
        text.markup.encode(rendered, MESSAGES, {"enable_thinking": False}) == expected["input_ids"]
    )


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_refuses_or_oversteps_gives_a_client_error(source, complaint):
    with pytest.raises(ApiError, match=complaint) as raised:
        ChatTemplate(source, {}).render(MESSAGES, {})
    assert raised.value.status == 400


def test_every_end_token_that_the_checkpoint_names_stops_a_request(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 7, 10**6]}))
    assert Text(folder).stop_tokens == {0, 2, 7}


def test_the_bytes_of_tokens_add_up_to_their_text(target_folder):
    text, sample = Text(target_folder), "a b\né🙂<|im_end|>"
    tokens = text.encode(sample, add_special_tokens=False)
    assert b"".join(map(text.token_bytes, tokens)) == sample.encode()


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_damaged_file_is_named(folder, file):
    (folder / file).write_text("{% if")
    with pytest.raises(TextError, match=f"{file}|chat template"):
        Text(folder)

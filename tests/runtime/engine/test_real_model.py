import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hack.support.hub import fetch
from specrelease_runtime.engine.request import Request
from specrelease_runtime.model.decoder import load_model
from specrelease_runtime.server.text import Text
from tests.runtime.engines import make_engine, run

pytestmark = pytest.mark.model

QUESTIONS = (
    "Repeat this exactly: The lighthouse keeper counted seven ships before the fog came in.",
    "Why do leaves change colour in autumn?",
)
TOKENS = 24


@pytest.fixture(scope="module")
def folder():
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder)


@pytest.fixture(scope="module")
def expected(folder):
    """Each question's prompt and greedy answer, by `transformers` alone."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = []
    for question in QUESTIONS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        tokens = reference.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0].tolist()
        answers.append((prompt, tokens[len(prompt) :]))
    return answers


@pytest.mark.parametrize("method", ["none", "ngram", "draft"])
def test_greedy_output_is_that_of_transformers(folder, model, expected, method):
    text, requests = Text(folder), []
    for id_, question in enumerate(QUESTIONS):
        rendered = text.template.render([{"role": "user", "content": question}], {})
        prompt = tuple(text.encode(rendered, add_special_tokens=False))
        requests.append(Request(id_, prompt, TOKENS, stop_tokens=text.stop_tokens))
    proposer = {"none": None, "ngram": "ngram", "draft": model}[method]
    engine = make_engine(model, proposer, 4, vocabulary=text.vocabulary, page_tokens=16)
    received = run(engine, *requests)
    assert [(list(it.prompt), received[it.id].tokens) for it in requests] == expected
    assert (received[0].accepted > 0) == (method != "none")

"""`generate` in transformers."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from hack.benchmarks.cpu.timing import Reply
from specrelease_runtime.kernels.cgroup import thread_count
from specrelease_runtime.kernels.memory import allocate


@cache
def load(folder, dtype):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    # The system may drop a mapped file's pages between turns, and our weights have huge pages too.
    for weight in model.parameters():
        weight.data = allocate(weight.shape, dtype, weight.device).copy_(weight.data)
    return model


def assistant(folder, dtype, depth, floor):
    model = load(folder, dtype)
    model.generation_config.num_assistant_tokens = depth
    model.generation_config.assistant_confidence_threshold = floor
    return model


class Transformers:
    def __init__(self, folder, dtype, text, **options):
        self._model = load(folder, dtype)
        self._options = options | {"do_sample": False, "eos_token_id": list(text.stop_tokens)}

    def reply(self, prompt, most):
        torch.set_num_threads(thread_count())
        tokens, streamer = torch.tensor([prompt]), _Streamer()
        mask = torch.ones_like(tokens)
        with torch.inference_mode():
            self._model.generate(
                tokens, attention_mask=mask, max_new_tokens=most, streamer=streamer, **self._options
            )
        torch.set_num_threads(1)  # As the C kernels keep it.
        return streamer.reply


class _Streamer:
    def __init__(self):
        self.reply, self._past_prompt = Reply(), False

    def put(self, tokens):
        if self._past_prompt:
            self.reply.take(tokens.flatten().tolist())
        self._past_prompt = True

    def end(self):
        pass

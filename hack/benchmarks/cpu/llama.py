"""llama.cpp through its C interface, with none of the Python server's work in a round."""

import weakref
from functools import cache

import llama_cpp as ggml
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from hack.benchmarks.cpu.gguf_file import gguf_of
from hack.benchmarks.cpu.ours import CONTEXT
from hack.benchmarks.cpu.timing import Reply
from specrelease_runtime.kernels.cgroup import thread_count

_SILENCE = ggml.llama_log_callback(lambda level, text, data: None)


@cache
def _load(folder, kind):
    ggml.llama_log_set(_SILENCE, None)
    ggml.llama_backend_init()
    options = ggml.llama_model_default_params()
    # Its fastest way to hold weights, and the system cannot drop their pages between turns.
    options.n_gpu_layers, options.load_mode = 0, ggml.LLAMA_LOAD_MODE_MMAP_MLOCK
    if not (model := ggml.llama_model_load_from_file(bytes(gguf_of(folder, kind)), options)):
        raise RuntimeError(f"llama.cpp cannot load {gguf_of(folder, kind)}")
    return model


class Context:
    def __init__(self, folder, kind, streams=1, flash=True):
        model, options = _load(folder, kind), ggml.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_seq_max = streams * CONTEXT, CONTEXT, streams
        options.n_threads = options.n_threads_batch = thread_count()
        options.flash_attn_type = int(flash)
        self._context = ggml.llama_init_from_model(model, options)
        weakref.finalize(self, ggml.llama_free, self._context)
        self._memory = ggml.llama_get_memory(self._context)
        self._vocabulary = ggml.llama_vocab_n_tokens(ggml.llama_model_get_vocab(model))
        self._batch = ggml.llama_batch_init(CONTEXT, 0, 1)

    def read(self, tokens, start, wanted=1, stream=0):
        """Logits for the last `wanted` of `tokens`, which replace all from position `start`."""
        ggml.llama_memory_seq_rm(self._memory, stream, start, -1)
        return self.decode([(stream, *pair) for pair in enumerate(tokens, start)], wanted)

    def decode(self, rows, wanted):
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (stream, position, token) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.seq_id[row][0] = token, position, stream
            batch.n_seq_id[row], batch.logits[row] = 1, row >= len(rows) - wanted
        if status := ggml.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = ggml.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (wanted, self._vocabulary))


class Lookup:
    """The prompt lookup that llama-cpp-python ships."""

    def __init__(self, size, depth):
        self._find = LlamaPromptLookupDecoding(size, depth)

    def start(self, prompt):
        pass

    def __call__(self, tokens):
        return self._find(np.array(tokens, dtype=np.intc)).tolist()


class Draft:
    """Greedy drafts, up to `depth` and until together they are less likely than `floor`."""

    def __init__(self, folder, kind, depth, floor):
        self._context, self._depth, self._floor = Context(folder, kind), depth, floor

    def start(self, prompt):
        self._context.read(prompt, 0)
        self._read = len(prompt)

    def __call__(self, tokens):
        # All that it read before the last token was accepted.
        self._read = min(self._read, len(tokens) - 1)
        drafts, unread, confidence = [], tokens[self._read :], 1.0
        while len(drafts) < self._depth and confidence >= self._floor:
            (logits,) = self._context.read(unread, self._read)
            self._read += len(unread)
            drafts += (unread := [int(logits.argmax())])
            confidence /= np.exp(logits - logits[drafts[-1]]).sum()
        return drafts


class Llama:
    def __init__(self, context, text, proposer=None):
        self._context, self._stops, self._proposer = context, text.stop_tokens, proposer

    def reply(self, prompt, most):
        reply = Reply()
        if self._proposer:
            self._proposer.start(prompt)
        reply.take(self._context.read(prompt, 0).argmax(1).tolist())
        while (room := most - len(reply.tokens)) and reply.tokens[-1] not in self._stops:
            tokens = [*prompt, *reply.tokens]
            drafts = self._proposer(tokens)[: room - 1] if self._proposer else []
            logits = self._context.read([tokens[-1], *drafts], len(tokens) - 1, len(drafts) + 1)
            kept = []
            for row, draft in zip(logits, [*drafts, None], strict=True):
                kept.append(int(row.argmax()))
                if kept[-1] != draft or draft in self._stops:
                    break
            reply.take(kept)
        return reply

    def start_streams(self, prompts):
        self._rows = [
            (stream, len(prompt), int(self._context.read(prompt, 0, stream=stream).argmax()))
            for stream, prompt in enumerate(prompts)
        ]
        return sum(map(len, prompts))

    def advance_streams(self):
        tokens = self._context.decode(self._rows, len(self._rows)).argmax(1).tolist()
        self._rows = [(stream, at + 1, tokens[stream]) for stream, at, _ in self._rows]
        return len(tokens)

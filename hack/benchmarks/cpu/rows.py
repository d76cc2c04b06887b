"""The rows of the table. In each, the contenders take turns, so that noise falls on all alike."""

import contextlib
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial

from hack.benchmarks.cpu import contenders, ours, prompts, rivals, serving
from hack.benchmarks.cpu.bandwidth import Bandwidth
from hack.support.measuring import weight_bytes
from specrelease_runtime.server.text import Text

MOST_TOKENS = 256
_TASKS = 6
_STREAMS = 8
_BURST = 8

MODES = ("n-gram", "draft")
_RIVALS = ("llama.cpp", "transformers")


@dataclass(frozen=True)
class Line:
    measure: str
    ours: str
    against: str
    ratio: str


def _ratio(measure, rates, mine, theirs):
    """The fastest of `mine` over the fastest of `theirs`."""
    sides = [max(names, key=rates.get) for names in (mine, theirs)]
    cells = [f"{rates[name]:.1f} tokens/s, {name.removeprefix('ours ')}" for name in sides]
    return Line(measure, *cells, f"{rates[sides[0]] / rates[sides[1]]:.2f}")


def _settle():
    """OpenMP's idle threads spin for a while, and would take a core from the next contender."""
    time.sleep(0.03)


def _race(order, batch, most):
    replies = defaultdict(list)
    for prompt in batch:
        for name, contender in order:
            _settle()
            replies[name].append(contender.reply(prompt, most))
        order.reverse()
    return replies


def _start(stack, servers):
    return {name: stack.enter_context(start()) for name, start in servers.items()}


def _rates(replies):
    """Tokens a second after each reply's first."""
    rates = {
        name: sum(it.decoded for it in own) / sum(it.decode_seconds for it in own)
        for name, own in replies.items()
    }
    print(*(f"{name}: {rate:.1f}" for name, rate in rates.items()), sep="; ", file=sys.stderr)
    return rates


class _Tally:
    def __init__(self):
        self._tokens, self._seconds = Counter(), Counter()

    def time(self, name, work):
        started = time.perf_counter()
        self._tokens[name] += work()
        self._seconds[name] += time.perf_counter() - started

    def rates(self):
        return {name: tokens / self._seconds[name] for name, tokens in self._tokens.items()}


class Rows:
    """One model's rows. Each that `ROWS` names is a method that yields lines."""

    def __init__(self, folder, draft, questions, tokens, chosen, modes, llama_server=None):
        self._folder, self._draft, self._text = folder, draft, Text(folder)
        self._questions, self._tokens, self._chosen = questions, tokens, chosen
        self._modes, self._llama_server = modes, llama_server
        self._sample = self._encode(prompts.sample(questions, _TASKS))

    def __iter__(self):
        for name in self._chosen:
            yield from ROWS[name](self)

    def single(self):
        names = ("ours K=0", "llama.cpp f16 unfused")
        _, rates = self._run_streams(names, [[it] for it in self._sample])
        yield _ratio("K=0, one stream", rates, names[:1], names[1:])

    def bandwidth(self):
        model, names = ours.load(self._folder), ("ours K=0",)
        bandwidth = Bandwidth(model.kernels)
        _, rates = self._run_streams(names, [[it] for it in self._sample], bandwidth)
        weights = model.weights
        unread = 0 if weights.embedding is weights.head else weights.embedding.data.nbytes
        context = sum(map(len, self._sample)) / _TASKS + self._tokens / 4
        step = (
            weight_bytes(model) - weights.rope.nbytes - unread + context * model.bytes_per_page(1)
        )
        read, limit = step * rates[names[0]] / 1e9, bandwidth.bytes_per_second / 1e9
        yield Line("Memory traffic", f"{read:.1f} GB/s", f"{limit:.1f} GB/s", f"{read / limit:.0%}")

    def streams(self):
        names = ("ours K=0", "llama.cpp f16", "llama.cpp bf16")
        batch = self._encode(prompts.sample(self._questions, _STREAMS))
        reading, decoding = self._run_streams(names, [batch])
        for measure, rates in (("K=0, eight streams", decoding), ("Prefill", reading)):
            for name in names[1:]:
                yield _ratio(measure, rates, names[:1], [name])

    def edits(self):
        names = ("ours n-gram", "ours K=0")
        rates = self._decode(names, self._encode(prompts.EDITS), 2 * self._tokens)
        yield _ratio("Small edits", rates, names[:1], names[1:])

    def draft(self):
        yield _ratio("Draft model", self._speculation, ["ours draft"], ["ours K=0"])

    def llama(self):
        yield self._best_against("llama.cpp")

    def transformers(self):
        yield self._best_against("transformers")

    def llama_server(self):
        heats = rivals.llama_heats(self._folder, self._draft, self._modes, self._llama_server)
        yield from self._served_against("llama-server", heats)

    def vllm(self):
        heats = rivals.vllm_heats(self._folder, self._draft, self._modes)
        yield from self._served_against("vLLM", heats)

    def server(self):
        served = serving.serve(self._folder, prompts.sample(self._questions, _TASKS), self._tokens)
        for measure, seconds in (
            ("Outside the forwards, engine", served.between_forwards),
            ("Outside the forwards, with HTTP", served.between_forwards + served.front_seconds),
        ):
            cells = (f"{1e3 * it / served.rounds:.2f} ms" for it in (seconds, served.seconds))
            yield Line(measure, *cells, f"{seconds / served.seconds:.1%}")
        held = serving.weights_and_kv(self._folder, served.positions)
        engine = served.engine_bytes - serving.bare_bytes()
        for measure, size in (
            ("Resident memory, engine", engine),
            ("Resident memory, with HTTP", engine + served.front_bytes),
        ):
            yield Line(
                measure, f"{size / 1e6:.0f} MB", f"{held / 1e6:.0f} MB", f"{size / held:.2f}"
            )

    def _best_against(self, rival):
        sides = self._speculating("ours"), self._speculating(rival)
        return _ratio(f"Best against {rival}", self._speculation, *sides)

    def _served_against(self, rival, heats):
        """The heat in which the rival does best counts."""
        lines = []
        with contextlib.ExitStack() as ours_up:
            mine = _start(ours_up, rivals.our_servers(self._folder, self._draft, self._modes))
            for heat in heats:
                with contextlib.ExitStack() as theirs_up:
                    theirs = _start(theirs_up, heat)
                    order = self._warmed([*mine.items(), *theirs.items()])
                    replies = _race(order, self._sample, self._tokens)
                build = next(iter(theirs.values())).build
                lines.append(_ratio(f"Served, against {rival}", _rates(replies), mine, theirs))
                if (plain := f"{rival} K=0") in theirs:
                    read = sum(map(len, self._sample))
                    rates = {
                        name: read / sum(it.prefill_seconds for it in own)
                        for name, own in replies.items()
                    }
                    prefill = _ratio(f"Served prefill, against {rival}", rates, mine, [plain])
        for line in (min(lines, key=lambda line: float(line.ratio)), prefill):
            yield replace(line, against=f"{line.against} ({build})")

    def _speculating(self, engine):
        return [f"{engine} {mode}" for mode in self._modes]

    @cached_property
    def _speculation(self):
        """One race serves all of the chosen rows that speculate on the questions."""
        names = ["ours K=0", "ours draft"] if "draft" in self._chosen else []
        for rival in _RIVALS:
            if rival in self._chosen:
                names += self._speculating("ours") + self._speculating(rival)
        return self._decode(dict.fromkeys(names), self._sample, self._tokens)

    def _decode(self, names, batch, most):
        replies = _race(self._build(names), batch, most)
        texts = [[it.tokens for it in replies[name]] for name in names if name.startswith("ours")]
        if any(text != texts[0] for text in texts):
            raise RuntimeError("speculation changed a reply")
        return _rates(replies)

    def _run_streams(self, names, batches, bandwidth=None):
        """Tokens a second in reading each batch's prompts, and then while all of it decodes."""
        order, reading, decoding = self._build(names, len(batches[0])), _Tally(), _Tally()
        for batch in batches:
            for name, contender in order:
                _settle()
                reading.time(name, partial(contender.start_streams, batch))
            for _ in range(self._tokens // 2 // _BURST):
                for name, contender in order:
                    _settle()
                    for _ in range(_BURST):
                        decoding.time(name, contender.advance_streams)
                if bandwidth:
                    bandwidth.sample(_settle)
        return reading.rates(), decoding.rates()

    def _build(self, names, streams=1):
        setting = self._folder, self._draft, self._text, streams
        return self._warmed([(name, contenders.build(name, *setting)) for name in names])

    def _warmed(self, built):
        for _, contender in built:
            contender.reply(self._sample[0][:16], 4)  # The first call pays for setting up.
        return built

    def _encode(self, questions):
        batch = [prompts.encode(self._text, question) for question in questions]
        if (longest := max(map(len, batch))) > (room := ours.CONTEXT - MOST_TOKENS):
            sys.exit(f"error: a sampled prompt has {longest} tokens, and {room} fit")
        return batch


ROWS = {
    "single": Rows.single,
    "bandwidth": Rows.bandwidth,
    "streams": Rows.streams,
    "edits": Rows.edits,
    "draft": Rows.draft,
    "llama.cpp": Rows.llama,
    "transformers": Rows.transformers,
    "llama-server": Rows.llama_server,
    "vllm": Rows.vllm,
    "server": Rows.server,
}

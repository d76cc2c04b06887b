"""The CPU table of docs/figures.md. Run it on Linux, on an otherwise idle machine."""

import argparse
import shutil
import sys
from dataclasses import astuple
from importlib.util import find_spec
from pathlib import Path

from hack.benchmarks.cpu import ours, prompts
from hack.benchmarks.cpu.rows import MODES, MOST_TOKENS, ROWS, Rows
from hack.support.hub import fetch
from specrelease_pod.sealing.sources import SourceError
from specrelease_runtime.kernels.cgroup import thread_count
from specrelease_runtime.kernels.select import select_kernels

_SMOLLM = "HuggingFaceTB/SmolLM2-{}-Instruct"
_WITH_LLAMA = {"single", "streams", "llama.cpp"}


def parse():
    parser = argparse.ArgumentParser("python -m hack.benchmarks.cpu", description=__doc__)
    add = parser.add_argument
    add("--prompts", type=Path, help="Spec-Bench's questions; unset, those in prompts.py")
    add("--characters", type=int, help="keep only so many from the start of each question")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--modes", nargs="+", choices=MODES, default=MODES, help="of which the best is taken")
    add("--models", nargs="+", default=[_SMOLLM.format("360M"), _SMOLLM.format("1.7B")])
    add("--draft", default=_SMOLLM.format("135M"))
    add("--tokens", type=int, default=48, help="the most in a reply to a question")
    add(
        "--llama-server",
        type=lambda it: Path(it).absolute(),
        help="one compiled with -DGGML_NATIVE=ON; unset, conda-forge's, which has no AVX",
    )
    options = parser.parse_args()
    if options.llama_server and not shutil.which(options.llama_server):
        parser.error(f"cannot run {options.llama_server}")
    if not 16 <= options.tokens <= MOST_TOKENS:
        parser.error(f"--tokens must be from 16 to {MOST_TOKENS}")
    if options.characters is not None and options.characters < 1:
        parser.error("--characters must be at least 1")
    if _WITH_LLAMA & {*options.rows} and not all(map(find_spec, ("llama_cpp", "gguf"))):
        parser.error('comparing with llama.cpp needs the bench extra: pip install -e ".[bench]"')
    try:
        path = options.prompts
        questions = prompts.read_questions(path) if path else prompts.QUESTIONS
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {options.prompts}: {error}")
    options.questions = [question[: options.characters] for question in questions]
    return options


def main():
    options = parse()
    try:
        draft, folders = fetch(options.draft), [fetch(name) for name in options.models]
    except SourceError as error:
        sys.exit(f"error: {error}")
    for name, folder in zip(options.models, folders, strict=True):
        print(f"\n{name} on {select_kernels('c').hardware_class}, {thread_count()} threads\n")
        print("| Measure | Ours | Against | Ratio |\n| --- | --- | --- | --- |", flush=True)
        asked = options.questions, options.tokens, options.rows, options.modes
        for line in Rows(folder, draft, *asked, options.llama_server):
            print("|", " | ".join(astuple(line)), "|", flush=True)
        ours.load.cache_clear()


if __name__ == "__main__":
    main()

"""How a container starts its engine: the command, and the engine's own arguments."""

import re
from dataclasses import dataclass

from specrelease_api.engines import DRIVERS
from specrelease_api.engines.vllm import MODULE
from specrelease_api.wire import Json
from specrelease_cli.errors import CliError
from specrelease_cli.importing import shell
from specrelease_cli.importing.variables import Variables

_PROGRAMS = {
    "vllm": rf"vllm\s+serve|-m\s+{re.escape(MODULE)}",
    "sglang": r"sglang\s+serve|-m\s+sglang\.launch_server",
    "llama.cpp": r"llama-server",
}
_SHELL = re.compile(r"(.*/)?(ba|da|a|z)?sh")
_OFFICIAL_VLLM = re.compile(r"(^|/)vllm/vllm-openai")


@dataclass(frozen=True)
class Launch:
    engine: str
    command: list[str] | None
    """None where the engine's usual one does the same."""
    arguments: list[str]


def engine_run_by(container: Json) -> str | None:
    text = " ".join([*container.get("command", ()), *container.get("args", ())])
    return next((engine for engine in _PROGRAMS if _start(engine, text)), None)


def engine_in_image(container: Json) -> str | None:
    image = container.get("image", "")
    return next((engine for engine in _PROGRAMS if engine in image), None)


def read_launch(container: Json, engine: str, variables: Variables) -> Launch:
    command = [variables.expanded(it) for it in container.get("command", ())]
    arguments = [variables.expanded(it) for it in container.get("args", ())]
    words = command + arguments
    at = next((at for at, it in enumerate(words) if re.fullmatch("-[a-z]*c", it)), 0)
    if at and _SHELL.fullmatch(words[0]) and words[at + 1 :]:
        return _in_script(engine, words[: at + 1], words[at + 1], variables)
    if engine_run_by(container) == engine:
        end = next(n for n in range(len(words) + 1) if _start(engine, " ".join(words[:n])))
        if not command:
            raise CliError("the image's entry point runs the engine: write it out as command")
        return Launch(engine, _unless_usual(engine, words[:end]), words[end:])
    if engine != "vllm":
        return Launch(engine, _unless_usual(engine, command), arguments)
    if not command and _OFFICIAL_VLLM.search(container.get("image", "")):
        return Launch(engine, None, arguments)
    # A wrapper gets the model in the form that it gets it now.
    is_flag = any(it.partition("=")[0] == "--model" for it in arguments)
    if is_flag and not command:
        raise CliError("the image's entry point is unknown: write it out as command")
    return Launch(engine, command + ["--model"] * is_flag, arguments)


def _in_script(engine: str, interpreter: list[str], script: str, variables: Variables) -> Launch:
    """Whatever the script does before the engine is kept as it is."""
    if not (start := _start(engine, script)):
        raise CliError(f"the script does not start {engine} by name: put its flags in args")
    head, rest = script[: start.end()], script[start.end() :]
    arguments = shell.split(rest, variables, assigned_in=head)
    plain = re.fullmatch(
        r"\s*(?:exec\s+)?([\w./-]+(?:\s+serve|\s+-m\s+[\w.]+)?)", head.replace("\\\n", " ")
    )
    if plain:
        return Launch(engine, _unless_usual(engine, plain[1].split()), arguments)
    model = " --model" * head.endswith(MODULE)
    return Launch(engine, [*interpreter, f'{head}{model} "$@"', "sh"], arguments)


def _unless_usual(engine: str, command: list[str]) -> list[str] | None:
    if tuple(command) == DRIVERS[engine].command:
        return None
    return command + ["--model"] * (command[-1:] == [MODULE])


def _start(engine: str, text: str) -> re.Match[str] | None:
    """The last mention that is in no comment."""
    program = _PROGRAMS[engine].replace(r"\s+", r"(?:\s|\\\n)+")
    found = re.finditer(rf"(?<![\w.=-])(?:{program})(?![^\s\\])", text)
    live = [it for it in found if not re.search(r"(^|\s)#[^\n]*\Z", text[: it.start()])]
    return live[-1] if live else None

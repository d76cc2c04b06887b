"""The bundle that a container's command stands for."""

import re
from dataclasses import dataclass

from specrelease_api.engines import DRIVERS
from specrelease_api.engines.driver import Driver
from specrelease_api.engines.vllm import RUNTIME_LORA_VARIABLE
from specrelease_api.wire import Json
from specrelease_api.words import is_in_bucket
from specrelease_cli.errors import CliError
from specrelease_cli.importing.engines import READERS
from specrelease_cli.importing.flags import Flag, Flags
from specrelease_cli.importing.launch import read_launch
from specrelease_cli.importing.remarks import Remarks
from specrelease_cli.importing.variables import Variables, referred_to, spelt

_FIRST_WITH_SHIM = 33


@dataclass(frozen=True)
class Served:
    bundle: Json
    port: int
    names: list[str]
    env: list[Json]
    """The variables that take the place of flags with credentials."""
    joins_itself: bool
    """Whether it has the engine's own flags for a group."""


def read_served(
    container: Json, engine: str, version: str | None, remarks: Remarks, size: int
) -> Served:
    """`version` is of the models that are in a bucket, and `size` is a replica's pods."""
    driver, variables = DRIVERS[engine], Variables(container, size)
    launch = read_launch(container, engine, variables)
    flags = Flags(driver, launch.arguments)
    reading = READERS[engine](flags, remarks)
    if not (model := reading.target["model"]):
        raise CliError(f"the arguments of {container['name']} name no model: put it first in them")
    if flags.leading:
        raise CliError(f"{len(flags.leading)} of the arguments follow no flag: check their quotes")
    flags.take_all("--host")
    joining = flags.take_all(" ".join((*driver.group, *driver.worker_flags))) if size > 1 else []
    env = _credentials(flags, driver, variables, remarks)
    for part in (reading.target, reading.proposer):
        if is_in_bucket(part.get("model")):
            if not version:
                raise CliError(f"{part['model']} cannot be read to seal it: give --model-version")
            part["revision"] = version
    adapters = _adapters(flags, driver, variables, reading.lora)
    common, speculative = _passed_on(flags, driver, remarks)
    if reading.proposer["method"] != "none":
        reading.proposer["args"] = [*reading.proposer.get("args", ()), *map(spelt, speculative)]
        remarks.note("speculation", "it is the proposer now, and starts as a canary")
    elif speculative:
        remarks.note(speculative[0].partition("=")[0], "left out, since nothing speculates")
    command = launch.command
    runtime = {"engine": engine, "image": container.get("image")} | reading.runtime
    runtime |= {
        "args": [spelt(it) for it in common],
        "expand": referred_to([*(command or ()), *common, *speculative]),
    }
    tagged = re.search(r":v0\.(\d{1,3})\.", container.get("image", ""))
    if driver.shim and tagged and int(tagged[1]) < _FIRST_WITH_SHIM:
        runtime["control"] = "restart"
        remarks.note("runtime.control", "restart, since this vLLM may refuse the shim's flags")
    parts = {"target": reading.target, "proposer": reading.proposer, "adapters": adapters}
    bundle = _without_blanks(parts | {"runtime": runtime})
    if command is not None:
        bundle["runtime"]["command"] = [spelt(it) for it in command]
    # Replies give the first name, which was the model's own unless it had others.
    return Served(bundle, reading.port, reading.names or [model], env, bool(joining))


def _credentials(flags: Flags, driver: Driver, variables: Variables, to: Remarks) -> list[Json]:
    env = []
    for flag in [it for it in flags.left if driver.look_up(driver.secret, it.name)]:
        flags.left.remove(flag)
        wanted = driver.look_up(driver.secret, flag.name)
        source = variables.holding(flag.values[0]) if len(flag.values) == 1 else None
        if source is None or flag.name.startswith("--admin"):
            to.lose(flag.name, f"a seal holds no credential: set {wanted} from a Secret")
        elif source != wanted:
            env.append({"name": wanted, "value": f"$({source})"})
    return env


def _adapters(flags: Flags, driver: Driver, variables: Variables, lora: list[Json]) -> Json:
    if any(it.name == driver.adapter_flag for it in flags.left):
        return {}
    is_enabled = any(it.name == "--enable-lora" for it in flags.left)
    switch = (variables.get(RUNTIME_LORA_VARIABLE) or "").strip().lower()
    # SGLang's routes are always on.
    loads = is_enabled and (driver is DRIVERS["sglang"] or switch in ("1", "true"))
    if lora or loads:
        flags.left = [it for it in flags.left if it.name != "--enable-lora"]
    return {"lora": lora, "allowLoading": loads or None}


def _passed_on(flags: Flags, driver: Driver, remarks: Remarks) -> tuple[list[str], list[str]]:
    """The words for every pod, and those for the pods that speculate."""
    kept: list[Flag] = []
    for flag in flags.left:
        if owner := driver.look_up(driver.owned, flag.name):
            remarks.lose(flag.name, f"in a release, {owner} decides that")
        else:
            kept.append(flag)
    drafting = [it for it in kept if it.name.startswith(driver.speculative)]
    common = [word for it in kept if it not in drafting for word in it.words]
    return common, [word for it in drafting for word in it.words]


def _without_blanks(document: Json) -> Json:
    inner = {k: _without_blanks(it) if isinstance(it, dict) else it for k, it in document.items()}
    return {key: it for key, it in inner.items() if it not in (None, [], {})}

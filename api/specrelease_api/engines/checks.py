"""What a bundle may ask of a stock engine. The engine itself judges whether it can run a model."""

import json
import re
from collections.abc import Iterable, Sequence

from specrelease_api.bundle import STOCK_VERIFIER, Bundle, Method, Policy, WantedControl
from specrelease_api.engines import driver_of
from specrelease_api.engines.driver import Driver, Findings, settings
from specrelease_api.words import is_in_bucket

_MOST_BYTES = 60_000  # The sealing Job gets the bundle in one variable.
_MOST_MOVING_ADAPTERS = 48  # Their commits come back in a termination message.
_MOST_DOTS = 8
_OUR_METHODS = (Method.NONE, Method.NGRAM, Method.DRAFT, Method.EAGLE3)
_RUNTIME_FIELDS = {"engine", "image", "agent_image", "image_generation", "args", "topology"}
_RUNTIME_FIELDS |= {"max_batch", "max_context", "kv_cache_tokens", "control", "command", "expand"}
_RUNTIME_FIELDS |= {"worker_command"}
_PROPOSER_FIELDS = {"method", "model", "file", "revision", "artifact", "vocabulary", "args"}
_PROPOSER_FIELDS |= {"max_depth", "min_confidence", "unchecked"}


def for_stock_engines_alone(bundle: Bundle) -> Findings:
    """What our own runtime does not take."""
    target, proposer, runtime = bundle.target, bundle.proposer, bundle.runtime
    for field, given in (
        ("target.file", target.file),
        ("target.quantization", target.quantization != "none" and target.quantization),
        ("target.model", is_in_bucket(target.model) and target.model),
        ("target.unchecked", target.unchecked),
        ("proposer.method", proposer.method not in _OUR_METHODS and proposer.method),
        ("proposer.model", is_in_bucket(proposer.model) and proposer.model),
        ("proposer.unchecked", proposer.unchecked),
        ("adapters", bundle.adapters is not None),
        ("runtime.command", runtime.command is not None),
        ("runtime.workerCommand", runtime.worker_command is not None),
        ("runtime.expand", runtime.expand),
        ("proposer.file", proposer.file),
        ("proposer.args", proposer.args),
        ("verifier.algorithm", bundle.verifier.algorithm == "engine" and "engine"),
        ("runtime.args", runtime.args),
        ("runtime.control", runtime.control),
        ("runtime.agentImage", runtime.agent_image),
    ):
        if given:
            value = f"'{given}'" if isinstance(given, str) else field
            is_unknown = field == "proposer.method" and not isinstance(given, Method)
            ours = f"use {', '.join(_OUR_METHODS)}, or " * is_unknown
            yield (
                field,
                f"{value} is not supported on the built-in engine: {ours}set runtime.engine",
            )


def target(bundle: Bundle) -> Findings:
    driver, runtime = driver_of(bundle), bundle.runtime
    yield from driver.unsupported(bundle)
    yield from _buckets(bundle)
    yield from _adapters(bundle)
    yield from _group(bundle)
    if runtime.control is WantedControl.LIVE and (why := _why_k_is_fixed(bundle)):
        yield "runtime.control", f"{why}: use auto or restart"
    for field, given in (
        ("target.file", bundle.target.file),
        ("proposer.file", bundle.proposer.file),
        ("target.quantization", bundle.target.quantization != "none"),
    ):
        if given and not driver.reads_gguf:
            yield field, f"{field} is for llama.cpp; give {runtime.engine} its own flag in args"
    for name, value in runtime:
        if value is not None and name not in _RUNTIME_FIELDS:
            yield _ours_alone(f"runtime.{type(runtime).model_fields[name].alias}")


def proposer(bundle: Bundle) -> Findings:
    driver, proposer = driver_of(bundle), bundle.proposer
    ours = {theirs.lower(): name for name, theirs in driver.methods.items()}
    # Another image or command may have methods that this version lacks.
    is_known = bundle.runtime.image in (None, driver.image) and bundle.runtime.command is None
    if ours.get(proposer.method, proposer.method) != proposer.method:
        yield "proposer.method", f"write {ours[proposer.method]}, as on every engine"
    elif (is_known or isinstance(proposer.method, Method)) and (why := unknown_method(bundle)):
        yield "proposer.method", why
    for name, field in type(proposer).model_fields.items():
        if name not in _PROPOSER_FIELDS and getattr(proposer, name) != field.default:
            yield _ours_alone(f"proposer.{field.alias}")


def unknown_method(bundle: Bundle) -> str | None:
    driver, method = driver_of(bundle), bundle.proposer.method
    known = (*driver.methods, *driver.other_methods)
    if method == Method.NONE or any(re.fullmatch(it, method) for it in known):
        return None
    names = ", ".join(known).replace(r"\w+", "*")
    advice = "" if isinstance(method, Method) else ". Another version needs its runtime.image"
    return (
        f"{bundle.runtime.engine} {driver.version} has no method {method}; it has {names}{advice}"
    )


def _buckets(bundle: Bundle) -> Findings:
    for role, part in (("target", bundle.target), ("proposer", bundle.proposer)):
        if not is_in_bucket(part.model):
            if part.unchecked:
                yield f"{role}.unchecked", "only an address goes unchecked: leave this out"
        elif not driver_of(bundle).reads_buckets:
            yield f"{role}.model", f"{bundle.runtime.engine} reads no bucket: mount it as a volume"
        elif not part.revision:
            why = "sealing cannot read a bucket"
            yield f"{role}.revision", f"{why}: give your own version or digest of {part.model}"


def _group(bundle: Bundle) -> Findings:
    driver, runtime = driver_of(bundle), bundle.runtime
    topology, command = runtime.topology, runtime.worker_command
    if command is not None and not (topology.nodes and command):
        yield "runtime.workerCommand", "it needs a program, and runtime.topology.nodes"
    if not topology.nodes:
        return
    devices = topology.tp * topology.pp * driver.data_parallel(bundle)
    if not driver.group:
        yield "runtime.topology.nodes", f"a replica of {runtime.engine} is one pod: leave it out"
    elif devices % topology.nodes:
        why = f"{devices} devices cannot be spread evenly over {topology.nodes} pods"
        yield "runtime.topology.nodes", f"{why}: change it, tp or pp"
    for flag, _ in settings(runtime.args or ()) if command is None else ():
        if _names(driver.group, flag):
            yield (
                "runtime.args",
                f"{flag} would contradict runtime.topology.nodes, which decides it",
            )


def _adapters(bundle: Bundle) -> Findings:
    driver, engine = driver_of(bundle), bundle.runtime.engine
    if bundle.adapters is None:
        return
    if driver.adapter_flag is None:
        yield "adapters", f"{engine} does not serve adapters by name: give its own flag in args"
        return
    lora, taken = bundle.adapters.lora or (), {bundle.target.model}
    for adapter in lora:
        if adapter.name in taken:
            yield "adapters.lora", f"{adapter.name} names two models: rename one"
        if is_in_bucket(adapter.model):
            yield "adapters.lora", f"{engine} reads no adapter from a bucket: mount {adapter.name}"
        taken.add(adapter.name)
    if sum(it.can_move for it in lora) > _MOST_MOVING_ADAPTERS:
        why = f"sealing finds the commits of at most {_MOST_MOVING_ADAPTERS} repositories"
        yield "adapters.lora", f"{why}: give the others their commit as revision"
    owned = {f"{driver.adapter_flag} --no-enable-lora": "adapters"}
    for flag, _ in settings(bundle.runtime.args or ()):
        if flag and driver.look_up(owned, flag):
            yield "runtime.args", f"{flag} would contradict adapters, which decides it"


def _command(bundle: Bundle) -> Findings:
    """A wrapper's own flags are its business, but the baseline must not speculate."""
    driver, command = driver_of(bundle), bundle.runtime.command or ()
    for flag in _flags_in(command):
        owner = driver.look_up(driver.owned, flag) if _names(driver.owned, flag) else ""
        if flag.startswith(driver.speculative) or (owner or "").startswith("proposer"):
            yield "runtime.command", f"{flag} belongs in proposer, or the baseline gets it too"
    is_shell = command and re.search(r"(^|/)(ba|da|a|z)?sh$", command[0])
    at = next((at for at, it in enumerate(command) if re.fullmatch("-[a-z]*c", it)), None)
    if is_shell and at:
        script, *rest = command[at + 1 :] or ("",)
        if not (rest and re.search(r"\$\{?@", script)):
            form = """[sh, -c, '... "$@"', sh]"""
            yield "runtime.command", f"the script would lose the engine's arguments: write {form}"


def _flags_in(command: Sequence[str]) -> list[str]:
    return [it.replace("_", "-") for it in re.findall(r"(?<![\w-])--\w[\w.-]*", " ".join(command))]


def _names(groups: Iterable[str], flag: str) -> bool:
    return any(flag in group.split() for group in groups)


def promise(bundle: Bundle) -> Findings:
    engine, policy = bundle.runtime.engine, bundle.controller.policy
    given, kept = bundle.verifier.to_json(), STOCK_VERIFIER.to_json()
    for name in (name for name in given if given[name] != kept.get(name)):
        message = f"{engine} verifies in its own way, and promises Distribution: leave {name} out"
        yield f"verifier.{name}", message
    if bundle.speculates and policy is not Policy.FIXED_K:
        if why := _why_k_is_fixed(bundle):
            yield "controller.policy", f"{why}: use fixed_k"
        elif policy is not Policy.BATCH_SCHEDULE:
            yield "controller.policy", f"{engine} has no profile: use fixed_k or batch_schedule"


def lossless(bundle: Bundle) -> Findings:
    for field, arguments in _arguments(bundle).items():
        for flag, value in settings(arguments):
            if flag and driver_of(bundle).lossy(flag, value):
                yield field, f"{flag} {value} accepts tokens that the target would not have made"


def arguments(bundle: Bundle) -> Findings:
    driver, given = driver_of(bundle), _arguments(bundle)
    if len(json.dumps(bundle.to_json())) > _MOST_BYTES:
        yield (
            "runtime.args",
            f"the bundle takes over {_MOST_BYTES} bytes: mount long values as files",
        )
    yield from _command(bundle)
    for field, words in given.items():
        if "--" in words:
            yield field, "-- would hide the arguments after it"
        for flag, value in settings(words):
            if not flag:
                yield field, f"{value!r:.80} follows no flag"
            elif objection := _objection(driver, field, flag):
                yield field, objection


def credentials(bundle: Bundle) -> Findings:
    driver = driver_of(bundle)
    commands = {"command": bundle.runtime.command, "workerCommand": bundle.runtime.worker_command}
    wrapped = {
        f"runtime.{field}": [it for it in _flags_in(words or ()) if _names(driver.secret, it)]
        for field, words in commands.items()
    }
    for field, words in {**_arguments(bundle), **wrapped}.items():
        for flag, _ in settings(words):
            if flag and (variable := driver.look_up(driver.secret, flag)):
                advice = f"set {variable} from a Secret in template"
                yield field, f"{flag} would be copied into every seal and log: {advice}"


def _objection(driver: Driver, field: str, flag: str) -> str | None:
    is_speculative = flag.startswith(driver.speculative)
    if any(character.isspace() for character in flag):
        return f"{flag!r:.80} must be two items, or joined by ="
    if flag.count(".") > _MOST_DOTS:
        return f"{flag!r:.80} nests keys more than {_MOST_DOTS} deep"
    if owner := driver.look_up(driver.owned, flag):
        return f"{flag} would contradict {owner}, which decides it"
    if is_speculative and field == "runtime.args":
        return f"{flag} belongs in proposer.args, since the baseline gets these too"
    if not is_speculative and field == "proposer.args":
        return f"{flag} belongs in runtime.args, unless it has a {driver.speculative[0]} form"
    return None


def _why_k_is_fixed(bundle: Bundle) -> str | None:
    driver = driver_of(bundle)
    return (
        driver.why_not_live(bundle)
        if driver.shim
        else f"K cannot be set on a running {bundle.runtime.engine}"
    )


def _ours_alone(field: str) -> tuple[str, str]:
    return field, f"{field} is for the engine specrelease alone"


def _arguments(bundle: Bundle) -> dict[str, Sequence[str]]:
    return {"runtime.args": bundle.runtime.args or (), "proposer.args": bundle.proposer.args or ()}

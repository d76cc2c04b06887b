"""What a bundle may ask of a stock engine. The engine itself judges whether it can run a model."""

import json
from collections.abc import Sequence

from specrelease_api.bundle import STOCK_VERIFIER, Bundle, Method, Policy, WantedControl
from specrelease_api.engines import driver_of
from specrelease_api.engines.driver import Driver, Findings, settings

# The sealed bundle must fit in the sealing Job's termination message.
_MOST_ARGUMENT_BYTES = 1500
_MOST_DOTS = 8
_HEADS = (Method.EAGLE, Method.EAGLE3, Method.MTP)
_RUNTIME_FIELDS = {"engine", "image", "agent_image", "image_generation", "args", "topology"}
_RUNTIME_FIELDS |= {"max_batch", "max_context", "kv_cache_tokens", "control"}
_PROPOSER_FIELDS = {"method", "model", "file", "revision", "artifact", "vocabulary", "args"}
_PROPOSER_FIELDS |= {"max_depth", "min_confidence"}


def for_stock_engines_alone(bundle: Bundle) -> Findings:
    """What our own runtime does not take."""
    target, proposer, runtime = bundle.target, bundle.proposer, bundle.runtime
    for field, given in (
        ("target.file", target.file),
        ("target.quantization", target.quantization != "none" and target.quantization),
        ("proposer.method", proposer.method in _HEADS and proposer.method),
        ("proposer.file", proposer.file),
        ("proposer.args", proposer.args),
        ("verifier.algorithm", bundle.verifier.algorithm == "engine" and "engine"),
        ("runtime.args", runtime.args),
        ("runtime.control", runtime.control),
        ("runtime.agentImage", runtime.agent_image),
    ):
        if given:
            value = f"'{given}'" if isinstance(given, str) else field
            yield field, f"{value} is not supported on our own runtime: set runtime.engine"


def target(bundle: Bundle) -> Findings:
    driver, runtime = driver_of(bundle), bundle.runtime
    yield from driver.unsupported(bundle)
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
    if proposer.method not in (Method.NONE, *driver.methods):
        yield (
            "proposer.method",
            f"{bundle.runtime.engine} {driver.version} has no method {proposer.method}; "
            f"it has {', '.join(driver.methods)}",
        )
    if proposer.method in (Method.EAGLE, Method.EAGLE3) and proposer.model is None:
        yield "proposer.model", f"method {proposer.method} needs a model"
    for name, field in type(proposer).model_fields.items():
        if name not in _PROPOSER_FIELDS and getattr(proposer, name) != field.default:
            yield _ours_alone(f"proposer.{field.alias}")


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
    if len(json.dumps(list(given.values()))) > _MOST_ARGUMENT_BYTES:
        yield "runtime.args", f"the two lists of args take over {_MOST_ARGUMENT_BYTES} bytes"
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
    for field, words in _arguments(bundle).items():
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

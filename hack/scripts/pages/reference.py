"""The reference: the resources' fields, their annotations and the stock engines' flags."""

import inspect
from collections.abc import Iterable, Iterator

from hack.scripts.pages.fields import field_table
from hack.scripts.pages.markdown import codes, document, table, wrapped
from specrelease_api.annotations import USAGE
from specrelease_api.commands import addressee
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.engines import DRIVERS
from specrelease_api.engines.driver import SET, Driver
from specrelease_api.holds import HoldSpec
from specrelease_api.log_entry import LogEntrySpec
from specrelease_api.names import ACKNOWLEDGED, COMMANDS
from specrelease_api.release import ReleaseSpec
from specrelease_api.schema import schema_of
from specrelease_api.status import Latch, ReleaseStatus
from specrelease_api.wire import Json


def page() -> str:
    spec = schema_of(ReleaseSpec)
    nested = {name: it for name, it in spec["properties"].items() if "properties" in it}
    flat = spec | {"properties": {k: v for k, v in spec["properties"].items() if k not in nested}}
    sections: dict[str, Json] = {"spec": flat}
    sections |= {f"spec.{name}": it for name, it in nested.items()}
    sections |= {"status": schema_of(ReleaseStatus), "DisableEvent": schema_of(DisableEventSpec)}
    sections |= {"Latch": schema_of(Latch), "Hold": schema_of(HoldSpec)}
    sections |= {"LogEntry": schema_of(LogEntrySpec)}
    intro = (
        "Every field of a SpeculativeRelease, a DisableEvent, a Latch, a Hold and a LogEntry "
        "(`specrelease.io/v1alpha1`). A field in bold is required wherever its parent is given. "
        "[Annotations](#annotations) and [stock engines](#stock-engines) follow."
    )
    parts = ["# Reference", wrapped(intro)]
    for title, schema in sections.items():
        parts += [f"## {title}", wrapped(schema["description"]), field_table(schema, title)]
    parts += [*_annotations(), "## Stock engines"]
    parts.append(
        wrapped(
            "What `bundle.runtime.engine` starts. A flag that the bundle or the pod decides is "
            "refused in `args`, under any alias or abbreviation. [Engines](engines.md) says what "
            "each can promise."
        )
    )
    for name, driver in DRIVERS.items():
        parts += _engine(name, driver)
    return document(*parts)


def _annotations() -> Iterator[str]:
    def usages(keys: Iterable[str]) -> str:
        return table(("Annotation", "Value", "Effect"), ((f"`{it}`", *USAGE[it]) for it in keys))

    yield "## Annotations"
    yield wrapped(
        "Commands are annotations on a SpeculativeRelease, which `kubectl specrelease` sets for "
        "you. The operator answers in `status.commands`, an Event and the log, and then replaces "
        f"the annotation with `{ACKNOWLEDGED}`. Of several at once, the first in this table is "
        "taken and the others are refused. So is one that would change nothing."
    )
    yield usages(COMMANDS)
    yield "### Which revision a rollback addresses"
    yield from _paragraphs(addressee)
    yield "### Who and why"
    yield wrapped(
        "The chart's admission policy lets each user write only their own name, and without it "
        "the log names nobody. Someone who may impersonate users can create an object with "
        "another's name, as a restore does. Reasons are not checked. A Hold has fields for both."
    )
    yield usages(it for it in USAGE if it not in COMMANDS)


def _engine(name: str, driver: Driver) -> Iterator[str]:
    methods = [f"`{it}`" + f" (`{own}`)" * (own != it) for it, own in driver.methods.items()]
    facts = {"Version": driver.version, "Default image": f"`{driver.image}`"}
    facts |= {f"For a pod with `{it}*`": f"`{own}`" for it, own in driver.device_images.items()}
    facts |= {
        "Default command": f"`{' '.join(driver.command)}`" if driver.command else "Its entry point",
        "Methods (its own names)": ", ".join(methods),
        "Other methods": codes(it.replace(r"\w+", "*") for it in driver.other_methods),
        "Speculation is switched": "Live, or by restart" if driver.shim else "By restart",
        "Flags that rule out live": _flags(" ".join(driver.not_live)),
        "Flags for `proposer.args`": codes(f"{_spelt(it)}*" for it in driver.speculative),
        "Models in a bucket": "Yes" if driver.reads_buckets else "No",
        "A replica on several nodes": "Yes" if driver.group else "No",
        "`adapters`": "Yes" if driver.adapter_flag else "No",
        "A draft's `vocab_size`": f"Within {driver.padding_gap} of the target's"
        if driver.padding_gap
        else "Equal to the target's",
        "Variables that are fixed": codes(f"{it}={value}" for it, value in driver.env.items()),
    }
    owned: dict[str, list[str]] = {}
    for group, owner in driver.owned.items():
        owned.setdefault(f"`{owner}`" if " " not in owner else owner, []).append(group)
    if driver.adapter_flag:
        owned["`adapters`, if it is set"] = [driver.adapter_flag]
    if driver.group:
        owned["`runtime.topology.nodes`, if it is set"] = list(driver.group)
    yield f"### {name}"
    yield table(("Setting", "Value"), (it for it in facts.items() if it[1]))
    yield from _paragraphs(type(driver))
    rows = ((owner, _flags(" ".join(groups))) for owner, groups in owned.items())
    yield table(("Decided by", "Flags"), rows)
    if driver.secret:
        secrets = ((_flags(group), f"`{variable}`") for group, variable in driver.secret.items())
        yield table(("Refused as a credential", "Set from a Secret in `template`"), secrets)


def _flags(group: str) -> str:
    return codes(map(_spelt, group.split()))


def _spelt(flag: str) -> str:
    """A driver holds the keys of a configuration with hyphens, and `--set PATH` as one flag."""
    stem, dot, key = flag.partition(".")
    is_key = stem in (SET, "--speculative-config")
    return f"{stem}{' ' if stem == SET else dot}{key.replace('-', '_')}" if is_key else flag


def _paragraphs(documented: object) -> list[str]:
    return [wrapped(it) for it in (inspect.getdoc(documented) or "").split("\n\n")]

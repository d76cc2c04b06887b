"""A container's environment and command line, by the kubelet's rules."""

import base64
import math
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from decimal import Decimal

from specrelease_sandbox.node.api import Object

# Given "configMap" or "secret" and a name, that object, or None where there is none.
Lookup = Callable[[str, str], Awaitable[Object | None]]

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_QUANTITY = re.compile(r"([-+]?[\d.]+(?:[eE][-+]?\d+)?)([a-zA-Z]*)")
_UNITS = {unit: Decimal(1000) ** power for power, unit in enumerate("num kMGTPE", -3)}
_UNITS |= {f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)}


class ConfigError(Exception):
    """The pod asks for something that is missing, or that the sandbox cannot give."""


def expand(text: str, env: Mapping[str, str]) -> str:
    """Replace each $(NAME) that is defined; $$ is an escaped $."""
    return _REFERENCE.sub(lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


def quantity(text: str) -> Decimal:
    if not (match := _QUANTITY.fullmatch(text)):
        raise ConfigError(f"{text!r} is not a quantity")
    return Decimal(match[1]) * _UNITS[match[2] or " "]


def field(pod: Object, path: str) -> str:
    if subscript := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
        return str(pod["metadata"].get(subscript[1], {}).get(subscript[2], ""))
    section, name = path.split(".")
    if name in ("labels", "annotations"):
        pairs = sorted(pod[section].get(name, {}).items())
        return "\n".join(f'{key}="{_escaped(value)}"' for key, value in pairs)
    if name in ("podIPs", "hostIPs"):
        name = name.removesuffix("s")
    return str(pod[section].get(name, ""))


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def resource(pod: Object, container: str, selector: Object) -> str:
    name = selector.get("containerName") or container
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    if not (spec := next((each for each in containers if each["name"] == name), None)):
        raise ConfigError(f"the pod has no container {name}")
    bound, kind = selector["resource"].split(".", 1)
    # No limit means the whole machine: the real one, not the generous one that the Node claims.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine = {"cpu": len(os.sched_getaffinity(0)), "memory": memory} if bound == "limits" else {}
    amount = spec.get("resources", {}).get(bound, {}).get(kind) or machine.get(kind, 0)
    return str(math.ceil(quantity(str(amount)) / (quantity(selector.get("divisor", "1")) or 1)))


async def contents(lookup: Lookup, kind: str, reference: Object) -> dict[str, bytes]:
    """The data of the ConfigMap or Secret that is referred to."""
    found = await lookup(kind, reference["name"])
    if found is None and not reference.get("optional"):
        raise ConfigError(f'{kind} "{reference["name"]}" not found')
    found = found or {}
    text = found.get("data", {}) if kind == "configMap" else {}
    encoded = found.get("binaryData" if kind == "configMap" else "data", {})
    data = {key: value.encode() for key, value in text.items()}
    return data | {key: base64.b64decode(value or "") for key, value in encoded.items()}


async def declared_env(
    pod: Object, container: Object, lookup: Lookup, given: Mapping[str, str]
) -> dict[str, str]:
    """The variables that the spec declares, over those that the node gives every container."""
    env = dict(given)
    for source in container.get("envFrom", []):
        kind = "configMap" if "configMapRef" in source else "secret"
        for key, data in (await contents(lookup, kind, source[f"{kind}Ref"])).items():
            env[source.get("prefix", "") + key] = os.fsdecode(data)
    for variable in container.get("env", []):
        if source := variable.get("valueFrom"):
            value = await _value_from(source, pod, container["name"], lookup)
        else:
            value = expand(variable.get("value", ""), env)
        if value is not None:
            env[variable["name"]] = value
    return env


async def _value_from(source: Object, pod: Object, container: str, lookup: Lookup) -> str | None:
    match source:
        case {"fieldRef": reference}:
            return field(pod, reference["fieldPath"])
        case {"resourceFieldRef": reference}:
            return resource(pod, container, reference)
        case {"configMapKeyRef": reference} | {"secretKeyRef": reference}:
            kind = "secret" if "secretKeyRef" in source else "configMap"
            data = (await contents(lookup, kind, reference)).get(reference["key"])
            if data is None and not reference.get("optional"):
                raise ConfigError(f'{kind} "{reference["name"]}" has no key {reference["key"]}')
            return None if data is None else os.fsdecode(data)
    raise ConfigError(f"the sandbox does not support valueFrom.{next(iter(source))}")

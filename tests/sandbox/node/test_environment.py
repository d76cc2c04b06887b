import os

import pytest

from specrelease_sandbox.node.environment import ConfigError, declared_env, expand, field, resource

POD = {
    "metadata": {"name": "chat-0", "labels": {"b": 'say "hi"', "specrelease.io/release": "chat"}},
    "spec": {
        "containers": [
            {"name": "main", "resources": {"requests": {"cpu": "1500m", "memory": "1536Mi"}}}
        ]
    },
}


async def lookup(kind, name):
    return {
        ("configMap", "settings"): {"data": {"A": "from the map", "B": "kept"}},
        ("secret", "hub"): {"data": {"token": "aGY="}},
    }.get((kind, name))


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$(A)-$(A)", "1-1"),
        ("$(UNSET)", "$(UNSET)"),
        ("$$(A)", "$(A)"),
        ("$$$(A)", "$1"),
        ("$A $(A", "$A $(A"),
        ("$(NESTED)", "$(A)"),
        ("$(EMPTY)", ""),
    ],
)
def test_references_expand_as_the_kubelet_expands_them(text, expanded):
    assert expand(text, {"A": "1", "NESTED": "$(A)", "EMPTY": ""}) == expanded


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("metadata.name", "chat-0"),
        ("metadata.labels['specrelease.io/release']", "chat"),
        ("metadata.annotations['absent']", ""),
        ("metadata.labels", 'b="say \\"hi\\""\nspecrelease.io/release="chat"'),
    ],
)
def test_a_field_of_the_pod_is_read_by_its_path(path, value):
    assert field(POD, path) == value


@pytest.mark.parametrize(
    ("name", "divisor", "value"),
    [
        ("requests.cpu", "0", "2"),
        ("requests.cpu", "1m", "1500"),
        ("requests.memory", "1Gi", "2"),
        ("requests.memory", "1e6", "1611"),
        ("requests.ephemeral-storage", "1", "0"),
    ],
)
def test_a_resource_is_rounded_up_in_units_of_its_divisor(name, divisor, value):
    assert resource(POD, "main", {"resource": name, "divisor": divisor}) == value


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_no_cpu_limit_reads_as_the_machine_s_real_cores():
    assert resource(POD, "main", {"resource": "limits.cpu"}) == str(len(os.sched_getaffinity(0)))


async def test_env_overrides_env_from_and_sees_only_what_came_before():
    container = {
        "name": "main",
        "envFrom": [
            {"configMapRef": {"name": "settings"}},
            {"secretRef": {"name": "absent", "optional": True}},
        ],
        "env": [
            {"name": "A", "value": "$(B) $(TOKEN)"},
            {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}},
            {
                "name": "LEFT_OUT",
                "valueFrom": {"secretKeyRef": {"name": "hub", "key": "x", "optional": True}},
            },
        ],
    }
    env = await declared_env(POD, container, lookup, {})
    assert env == {"A": "kept $(TOKEN)", "B": "kept", "TOKEN": "hf"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"secretKeyRef": {"name": "absent", "key": "x"}}, 'secret "absent" not found'),
        ({"configMapKeyRef": {"name": "settings", "key": "x"}}, '"settings" has no key x'),
        ({"fileKeyRef": {}}, "does not support valueFrom.fileKeyRef"),
    ],
)
async def test_a_variable_that_cannot_be_had_is_named(source, message):
    container = {"name": "main", "env": [{"name": "X", "valueFrom": source}]}
    with pytest.raises(ConfigError, match=message):
        await declared_env(POD, container, lookup, {})

import pytest

from hack.scripts.crds import definitions


def fields(node, path=""):
    node = node.get("items", node)
    for name, field in node.get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")


def schema(crd):
    return crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]


@pytest.mark.parametrize("crd", definitions(), ids=lambda crd: crd["spec"]["names"]["kind"])
def test_kubectl_explain_has_words_for_every_field(crd):
    assert [path for path, field in fields(schema(crd)) if not field.get("description")] == []


def test_the_api_server_adds_nothing_to_a_bundle():
    with_defaults = [path for path, field in fields(schema(definitions()[0])) if "default" in field]
    assert ".spec.canary.gate.alpha" in with_defaults
    assert not [path for path in with_defaults if path.startswith(".spec.bundle")]

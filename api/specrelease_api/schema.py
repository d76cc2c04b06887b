"""A model's schema, in the form that the API server takes."""

from pydantic import BaseModel

from specrelease_api.wire import Json, without_nulls


def schema_of(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs"))


def _structural(node: Json, shared: Json) -> Json:
    """The API server takes no references, null unions, constants or numeric exclusive bounds."""
    node = dict(node)
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option.get("type") != "null")
        node = only | node
    if "$ref" in node:
        node = shared[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if exclusive in node:
            node |= {bound: node[exclusive], exclusive: True}
    if node.get("default") is None:
        node.pop("default", None)
    else:
        node["default"] = without_nulls(node["default"])
    if isinstance(open_ended := node.get("additionalProperties"), bool):
        del node["additionalProperties"]
        node |= {"x-kubernetes-preserve-unknown-fields": True} if open_ended else {}
    return node | _structural_children(node, shared)


def _structural_children(node: Json, shared: Json) -> Json:
    if "items" in node:
        return {"items": _structural(node["items"], shared)}
    fields = {
        name: _structural(field, shared) for name, field in node.get("properties", {}).items()
    }
    return {"properties": fields} if fields else {}

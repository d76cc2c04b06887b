"""Base classes for values that are written as camelCase JSON."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

Json = dict[str, Any]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$", max_length=71)]
EpochSeconds = Annotated[float, Field(ge=0, le=2**34)]
DNS_LABEL = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"
DnsLabel = Annotated[str, Field(pattern=DNS_LABEL, max_length=63)]
_LONGEST_TEXT = 2000
_LARGEST_NUMBER = 2**48


class Value(BaseModel):
    """Written by our own programs. Unknown fields are skipped, so versions can be mixed."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Input(Value):
    """Written by people. An unknown field is a typo."""

    model_config = ConfigDict(extra="forbid")


class Rule(NamedTuple):
    """What must hold across fields: in CEL for the API server, and in Python for all else."""

    message: str
    expression: str
    holds: Callable[[Any], object]


def _add_rules(schema: Json, model: type[Any]) -> None:
    rules = [{"rule": it.expression, "message": it.message} for it in model.rules]
    schema["x-kubernetes-validations"] = rules


class RuledInput(Input):
    model_config = ConfigDict(json_schema_extra=_add_rules)
    rules: ClassVar[tuple[Rule, ...]]

    @model_validator(mode="after")
    def _keeps_its_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise ValueError(rule.message)
        return self


def without_nulls(value: Any) -> Any:
    """A copy as the API server would see it, where a null field is an absent one."""
    if isinstance(value, dict):
        return {str(key): without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def within_limits(value: Any) -> Any:
    """A copy that any object in the cluster has room for: long texts are cut short.

    Raises ValueError for a number that canonical JSON cannot hold.
    """
    if isinstance(value, dict):
        return {key[:_LONGEST_TEXT]: within_limits(item) for key, item in value.items()}
    if isinstance(value, list):
        return [within_limits(item) for item in value]
    if isinstance(value, int | float) and not abs(value) < _LARGEST_NUMBER:
        raise ValueError("a number is out of range")
    if isinstance(value, float) and abs(value) < 1 / _LARGEST_NUMBER:
        return 0.0  # Dividing by it could overflow.
    return value[:_LONGEST_TEXT] if isinstance(value, str) else value


def within(document: Json, key: str) -> Json:
    """The object at that key, or an empty one."""
    return inner if isinstance(inner := document.get(key), dict) else {}

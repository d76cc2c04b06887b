"""Base classes for values that are written as camelCase JSON."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field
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


def cel(*rules: tuple[str, str]) -> ConfigDict:
    """Rules for the API server, as (expression, message), that mirror a model's validators."""
    return ConfigDict(
        json_schema_extra={
            "x-kubernetes-validations": [{"rule": rule, "message": why} for rule, why in rules]
        }
    )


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

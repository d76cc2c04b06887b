"""Reading a request's JSON. What is not implemented is refused, unless it would change nothing.

Any other option or value gets 400, as do images and audio. `null` counts as absent, and `2.0` as 2.
"""

import re
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from specrelease_pod.serving.errors import ApiError, invalid, unsupported

# Checking a body stops every stream meanwhile, for a time that grows with its values.
MAX_VALUES = 16_384
_UNION_MEMBER = re.compile(r"(constrained-)?str|bool|int|.*\[.*\]|Tool")

_T = TypeVar("_T")
# Complaining of each of a million items would stall every stream.
List = Annotated[list[_T], Field(fail_fast=True)]
Neutral = dict[str, tuple[Any, ...]]


class Body(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )
    neutral: ClassVar[Neutral] = {}
    """Options, with the values at which they ask for nothing."""
    labels: ClassVar[tuple[str, ...]] = ()
    """Options that change no reply, whatever their value."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: _whole(value)
            for name, value in data.items()
            if not (value is None or name in cls.labels or value in cls.neutral.get(name, ()))
        }

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            document = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, "invalid_json", f"the body is not JSON: {error}") from None
        if not isinstance(document, dict):
            raise ApiError(400, "invalid_json", "the body must be a JSON object")
        _check_size(document)
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise _explain(error) from None


def is_tokens(values: list[Any]) -> bool:
    return not values or isinstance(values[0], int)


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and some clients write 2 as 2.0."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**64
    return int(value) if is_whole else value


def _check_size(document: dict[str, Any]) -> None:
    """A prompt's token IDs count as one value: they are quick to check, or fail at once."""
    prompt, values = document.get("prompt"), [document]
    prompts = prompt[:MAX_VALUES] if isinstance(prompt, list) else []
    tokens = {id(it) for it in (prompt, *prompts) if isinstance(it, list) and is_tokens(it)}
    for value in values:
        members = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | list) and id(value) not in tokens:
            if len(values) + len(members) > MAX_VALUES:
                raise invalid(None, f"the body has more than {MAX_VALUES} values")
            values.extend(members)


def _explain(error: ValidationError) -> ApiError:
    """Of a union's complaints, the one that got furthest says the most."""
    faults = error.errors(include_url=False)
    first = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(
        first,
        key=lambda it: (
            len(it["loc"]),
            it["type"] == "extra_forbidden",
            not it["type"].endswith("_type"),
        ),
    )
    # The other parts of a location name the members of unions.
    parts = [str(part) for part in fault["loc"] if not _UNION_MEMBER.fullmatch(str(part))]
    param = ".".join(parts)[:128]
    if fault["type"] == "extra_forbidden":
        return unsupported(param or "an option")
    if fault["type"] == "too_long":
        return invalid(param, f"{param} may have at most {fault['ctx']['max_length']} items")
    return invalid(param, f"{param}: {fault['msg']}")

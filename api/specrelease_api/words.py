"""The kinds of text that a bundle holds."""

from typing import Annotated

from pydantic import Field

ModelName = Annotated[
    str, Field(pattern=r"^(/.+|(s3|gs|az)://[!-~]+|[\w.-]+(/[\w.-]+)?)$", max_length=256)
]
Word = Annotated[str, Field(min_length=1, max_length=128)]
ImageName = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=256)]
GgufFile = Annotated[str, Field(pattern=r"^([\w-][\w.-]*/)*[\w.-]+\.gguf$", max_length=256)]
Arguments = Annotated[tuple[Annotated[str, Field(max_length=8192)], ...], Field(max_length=512)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][\w.-]*$", max_length=128)]


def is_in_bucket(model: str | None) -> bool:
    """Whether it is in an object store, which only the engine reads."""
    return (model or "").startswith(("s3://", "gs://", "az://"))

"""The cluster that the tests were told to use."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "SPECRELEASE_TEST_TARGET"


@dataclass(frozen=True)
class Target:
    env: dict[str, str]
    """KUBECONFIG, and a PATH with kubectl and helm."""
    registry: str
    tag: str
    docker_config: str
    is_emulated: bool = False
    """Python is then some forty times slower, on one core."""

    @property
    def operators(self) -> int:
        return 1 if self.is_emulated else 2

    def repository(self, part: str) -> str:
        return f"{self.registry}/specrelease-{part}"

    def image(self, part: str) -> str:
        return f"{self.repository(part)}:{self.tag}"

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self)))

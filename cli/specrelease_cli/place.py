"""The cluster and the namespace that a verb is aimed at."""

import shlex
from typing import NamedTuple


class Place(NamedTuple):
    """Where to look. What is None comes from the kubeconfig."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    @property
    def flags(self) -> str:
        """Those that choose the cluster."""
        given = {"context": self.context, "kubeconfig": self.kubeconfig}
        return shlex.join(f"--{flag}={value}" for flag, value in given.items() if value)


HERE = Place()

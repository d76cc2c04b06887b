"""What the reader must be told, so that nothing is dropped in silence."""

from dataclasses import dataclass, field


@dataclass
class Remarks:
    notes: list[str] = field(default_factory=list)
    """Differences that clients will not see."""
    losses: list[str] = field(default_factory=list)

    def note(self, what: str, why: str) -> None:
        self.notes.append(f"{what}: {why}")

    def lose(self, what: str, why: str) -> None:
        self.losses.append(f"{what}: {why}")

"""The weights of our two Services in the user's HTTPRoute. Nothing else in it is ours."""

from dataclasses import dataclass
from typing import Self

from specrelease_api.wire import Json
from specrelease_operator.world import Route

CANDIDATE_SERVICE = "candidate-service"
"""The value of its component label."""
_MOST_WEIGHT = 1_000_000


@dataclass(frozen=True)
class Backends:
    namespace: str
    stable: str
    candidate: str

    @classmethod
    def of(cls, release: Json) -> Self:
        namespace, name = release["metadata"]["namespace"], release["metadata"]["name"]
        service = release["spec"].get("service", {}).get("name", name)
        return cls(namespace, service, f"{name}-candidate")

    def read(self, route: Json) -> Route:
        name, rules = route["metadata"]["name"], route["spec"].get("rules", [])
        if not (ours := [rule for rule in rules if self._find(rule, self.stable)]):
            return Route(name, f"none of its rules has the Service {self.stable} as a backend")
        weights = [self._weights(rule) for rule in ours]
        fixed_totals = [self._weights(rule)[1] for rule in ours if self._is_shared(rule)]
        return Route(
            name,
            has_candidate=any(self._find(rule, self.candidate) for rule in ours),
            percent=round(max(100 * part / (total or 1) for part, total in weights), 2),
            least_percent=max((100 / total for total in fixed_totals if total), default=0),
        )

    def split(self, route: Json, percent: float | None) -> Json:
        """The route with `percent` of our share for the candidate. None takes its backend out."""
        rules = [
            rule | {"backendRefs": self._split(rule, percent)}
            if self._find(rule, self.stable)
            else rule
            for rule in route["spec"].get("rules", [])
        ]
        return route | {"spec": route["spec"] | {"rules": rules}} if rules else route

    def _split(self, rule: Json, percent: float | None) -> list[Json]:
        refs, (_, total) = rule["backendRefs"], self._weights(rule)
        stable, candidate = self._find(rule, self.stable), self._find(rule, self.candidate)
        hundredths = round(100 * (percent or 0))
        if not self._is_shared(rule):
            while total * hundredths % 10_000 and 10 * total <= _MOST_WEIGHT:
                total *= 10
        part = total * hundredths // 10_000
        ours = [stable | {"weight": total - part}]
        if percent is not None:
            ours.append((candidate or stable) | {"name": self.candidate, "weight": part})
        if not candidate:
            return [new for ref in refs for new in (ours if ref is stable else [ref])]
        replaced = {id(stable): ours[:1], id(candidate): ours[1:]}
        return [new for ref in refs for new in replaced.get(id(ref), [ref])]

    def _is_shared(self, rule: Json) -> bool:
        """Beside another backend our total is the user's choice. Alone, any total will do."""
        return len(rule["backendRefs"]) > 1 + bool(self._find(rule, self.candidate))

    def _weights(self, rule: Json) -> tuple[int, int]:
        """The candidate's, and the sum of both of ours."""
        stable, candidate = (
            ref.get("weight", 1) if ref else 0
            for ref in (self._find(rule, self.stable), self._find(rule, self.candidate))
        )
        return candidate, stable + candidate

    def _find(self, rule: Json, service: str) -> Json:
        defaults = {"group": "", "kind": "Service", "namespace": self.namespace}
        wanted = (defaults | {"name": service}).items()
        refs: list[Json] = rule.get("backendRefs", [])
        return next((ref for ref in refs if wanted <= (defaults | ref).items()), {})

"""The weights of our two Services in the user's HTTPRoute. Nothing else in it is ours.

Outside a canary the route is as it was written. During one it has a note of the written weights,
so that they come back however the canary ends.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from specrelease_api.bundle import abbreviate, digest_of
from specrelease_api.names import WRITTEN_WEIGHTS
from specrelease_api.release import Service
from specrelease_api.wire import Json
from specrelease_operator.cluster import (
    FIELD_MANAGER,
    ClusterError,
    Kind,
    Namespace,
    about,
)
from specrelease_operator.cluster.conditions import explain
from specrelease_operator.manifests.owned import service_names
from specrelease_operator.traffic.interface import Course, Led
from specrelease_operator.traffic.loans import Notes
from specrelease_operator.world import Route

KIND, NOTES = Kind.HTTPRoute, Notes(WRITTEN_WEIGHTS)
_SUFFIX = "-candidate"
_MOST_WEIGHT = 1_000_000
_NO_TIMEOUT = (
    "a rule has no timeouts.request, and a gateway built on Envoy then cuts a reply at 15 s: "
    "set it, to 0s for no limit"
)


async def lead(course: Course) -> Led:
    namespace, release, route = course.namespace, course.release, course.http_route
    # Taking a share away needs no Service.
    if route is None or (course.is_blocked and course.percent):
        return Led()
    is_named = route["metadata"]["name"] == course.settings.http_route
    wanted = Backends.of(release).split(route, course.percent if is_named else None)
    try:
        await _write(namespace, route, wanted)
    except ClusterError as error:
        if error.is_conflict:
            raise
        return Led((about(route, error),), holds_pods=course.is_moving)
    return Led()


async def read(namespace: Namespace, release: Json) -> tuple[Json | None, Route | None]:
    if not (name := name_of(release)):
        return None, None
    try:
        stored = await namespace.get(Kind.HTTPRoute, name)
    except ClusterError as error:  # No trouble with a route may keep a rollback from the pods.
        was_ours = "route" in release.get("status", {})
        return None, Route(name, f"it cannot be read: {error}", was_ours)
    if stored is None:
        return None, Route(name, "it does not exist in this namespace")
    return stored, Backends.of(release).read(stored)


async def hand_back(namespace: Namespace, item: Json, release: str) -> None:
    note = NOTES.on(item).get(release, {})
    ours = Backends(namespace.name, str(note.get("service")), release + _SUFFIX, note.get("port"))
    await _write(namespace, item, ours.split(item, None))


def name_of(release: Json) -> str | None:
    """The route in status comes first: one that `spec` has left is handed back first."""
    remembered: str | None = release.get("status", {}).get("route", {}).get("name")
    return remembered or release["spec"].get("service", {}).get("httpRoute")


async def _write(namespace: Namespace, route: Json, wanted: Json) -> None:
    """A write makes us the manager of all its rules, with whom Helm's next one would conflict."""
    if wanted != route:
        route = await namespace.replace(wanted, manager=FIELD_MANAGER)
    managers = route["metadata"].get("managedFields", [])
    if (others := [it for it in managers if it["manager"] != FIELD_MANAGER]) != managers:
        metadata = route["metadata"] | {"managedFields": others or [{}]}
        await namespace.replace(route | {"metadata": metadata})


class _Noted(NamedTuple):
    """One rule: our weights as we left them, and as they were written."""

    rule: str
    part: int
    total: int
    written_total: int
    was_listed: int


@dataclass(frozen=True)
class Backends:
    namespace: str
    stable: str
    candidate: str
    port: int | None
    """None stands for any."""

    @classmethod
    def of(cls, release: Json) -> Self:
        port = release["spec"].get("service", {}).get("port", Service().port)
        return cls(release["metadata"]["namespace"], *service_names(release), port)

    def read(self, route: Json) -> Route:
        name, rules = route["metadata"]["name"], route["spec"].get("rules", [])
        if not (ours := [rule for rule in rules if self._find(rule, self.stable)]):
            backend = f"port {self.port} of the Service {self.stable}"
            return Route(name, f"none of its rules has {backend} as a backend")
        weights = [self._weights(rule) for rule in ours]
        fixed_totals = [self._weights(rule)[1] for rule in ours if self._is_shared(rule)]
        is_timed = all("request" in rule.get("timeouts", {}) for rule in ours)
        return Route(
            name,
            _denial(route, "Accepted"),
            has_candidate=any(self._find(rule, self.candidate) for rule in ours),
            percent=round(max(100 * part / (total or 1) for part, total in weights), 2),
            least_percent=max((100 / total for total in fixed_totals if total), default=0),
            warning=_denial(route, "ResolvedRefs") or (None if is_timed else _NO_TIMEOUT),
        )

    def split(self, route: Json, percent: float | None) -> Json:
        """The route with `percent` of our share for the candidate. None takes its backend out."""
        release, before = self.candidate.removesuffix(_SUFFIX), route["spec"].get("rules", [])
        names, noted, notes, rules = _names(before), _noted(route, release), list[_Noted](), []
        for name, rule in zip(names, before, strict=True):
            if not self._find(rule, self.stable):
                # The second Service has one port, so a backend on another leads nowhere.
                stray = replace(self, port=None)._find(rule, self.candidate)
                there = replace(self, port=stray.get("port"))
                is_stray = stray and there._find(rule, self.stable)
                rules.append(there._with(rule, there._weights(rule)[1], None) if is_stray else rule)
                continue
            total, is_listed = self._as_written(rule, name, noted, names)
            if percent:
                rules.append(self._with(rule, *self._shares(rule, total, percent)))
                notes.append(_Noted(name, *self._weights(rules[-1]), total, is_listed))
            else:
                rules.append(self._with(rule, total, 0 if is_listed and percent == 0 else None))
        note = {"service": self.stable, "port": self.port, "rules": notes} if notes else None
        spec = route["spec"] | {"rules": rules} if rules else route["spec"]
        return NOTES.put(route, release, note) | {"spec": spec}

    def _as_written(
        self, rule: Json, name: str, noted: list[_Noted], names: list[str]
    ) -> tuple[int, int]:
        """Our total, and whether the candidate was listed.

        Weights that are not as we left them have been written since. Those that are, in a rule
        that we do not know, came with an edit of its matches or with a copy.
        """
        weights, is_listed = self._weights(rule), bool(self._find(rule, self.candidate))
        alike = [it for it in noted if is_listed and (it.part, it.total) == weights]
        note = min(alike, key=lambda it: (it.rule != name, it.rule in names), default=None)
        return (note.written_total, note.was_listed) if note else (weights[1], int(is_listed))

    def _shares(self, rule: Json, total: int, percent: float) -> tuple[int, int]:
        hundredths = round(100 * percent)
        if not self._is_shared(rule):
            while total * hundredths % 10_000 and 10 * total <= _MOST_WEIGHT:
                total *= 10
        part = total * hundredths // 10_000
        return total - part, part

    def _with(self, rule: Json, weight: int, candidates: int | None) -> Json:
        stable, candidate = self._find(rule, self.stable), self._find(rule, self.candidate)
        ours = [stable | {"weight": weight}]
        if candidates is not None:
            ours.append((candidate or stable) | {"name": self.candidate, "weight": candidates})
        replaced = {id(stable): ours[:1] if candidate else ours, id(candidate): ours[1:]}
        refs = [new for ref in rule["backendRefs"] for new in replaced.get(id(ref), [ref])]
        return rule | {"backendRefs": refs}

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
        defaults = {"group": "", "kind": "Service", "namespace": self.namespace, "port": self.port}
        wanted = {key: it for key, it in defaults.items() if it is not None} | {"name": service}
        refs: list[Json] = rule.get("backendRefs", [])
        return next((ref for ref in refs if wanted.items() <= (defaults | ref).items()), {})


def _names(rules: list[Json]) -> list[str]:
    """By what each matches, which stays as rules are added, removed or moved."""
    digests = [abbreviate(digest_of(rule.get("matches", []))) for rule in rules]
    return [f"{it}-{digests[:index].count(it)}" for index, it in enumerate(digests)]


def _noted(route: Json, release: str) -> list[_Noted]:
    try:
        rules = NOTES.on(route)[release]["rules"]
        return [_Noted(str(name), *map(int, numbers)) for name, *numbers in rules]
    except (KeyError, OverflowError, TypeError, ValueError):
        return []


def _denial(route: Json, type_: str) -> str | None:
    """What a gateway says against the route as it now is."""
    generation = route["metadata"].get("generation")
    for parent in route.get("status", {}).get("parents", ()):
        for it in parent.get("conditions", ()):
            is_current = it.get("observedGeneration", generation) == generation
            if (it["type"], it["status"]) == (type_, "False") and is_current:
                words = explain(it["reason"], it.get("message"))
                field = "parentRefs and hostnames" if type_ == "Accepted" else "backendRefs"
                gateway = parent["parentRef"]["name"]
                return f"{gateway} says {type_}: False, {words} (check the route's {field})"
    return None

"""What clients may do to an engine's adapters, and how well drafts do for each."""

from collections import Counter

from specrelease_api.adapters import LOADED_LATER, NO_ADAPTER
from specrelease_api.agent import AdapterDrafts
from specrelease_api.bundle import Bundle
from specrelease_api.engines import driver_of
from specrelease_api.wire import Json
from specrelease_pod.records import Arrival, Departure, RoundRecord
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import ApiError


def _sealed_names(bundle: Bundle) -> set[str]:
    return {it.name for it in (bundle.adapters and bundle.adapters.lora) or ()}


class Loading:
    """Loading adapters at run time.

    `adapters.allowLoading: true` also relays the engine's routes that load and unload an adapter. A
    sealed adapter's or the target's name gets 403 `sealed_model`.
    """

    def __init__(self, config: Config) -> None:
        bundle = config.bundle
        self._paths = driver_of(bundle).adapter_routes
        self._sealed = {*_sealed_names(bundle), *config.model_names}
        is_allowed = bundle.adapters and bundle.adapters.allow_loading
        self.routes = [f"POST {path}" for path in self._paths if is_allowed]

    def check(self, path: str, request: Json | None) -> None:
        """A sealed name must go on meaning the sealed weights. Raises ApiError."""
        if path not in self._paths:
            return
        if not isinstance(name := (request or {}).get("lora_name"), str):
            raise ApiError(400, "invalid_body", "the body must be JSON, with a lora_name")
        if name in self._sealed:
            raise ApiError(
                403, "sealed_model", f"{name} is sealed, and only a new bundle changes it"
            )


class Acceptance:
    """Clients choose the names of what they load, so those share one count."""

    def __init__(self, bundle: Bundle) -> None:
        self._is_wanted = bundle.adapters is not None
        self._sealed = _sealed_names(bundle)
        self._open: dict[int, str] = {}
        self._drafted: Counter[str] = Counter()
        self._accepted: Counter[str] = Counter()

    def follow(self, event: Arrival | Departure) -> None:
        if isinstance(event, Departure):
            self._open.pop(event.request_id, None)
        elif self._is_wanted:
            other = LOADED_LATER if event.adapter else NO_ADAPTER
            self._open[event.request_id] = event.adapter if event.adapter in self._sealed else other

    def record(self, round_: RoundRecord) -> None:
        for it in round_.requests:
            if it.drafted and (name := self._open.get(it.request_id)):
                self._drafted[name] += it.drafted
                self._accepted[name] += it.accepted

    def so_far(self) -> tuple[AdapterDrafts, ...]:
        return tuple(
            AdapterDrafts(name=name, drafted=drafted, accepted=self._accepted[name])
            for name, drafted in self._drafted.items()
        )

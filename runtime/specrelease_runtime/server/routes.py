"""The serving port: the OpenAI routes, health, metrics, and the records of control.

Every reply and chunk has the release ID as its `system_fingerprint`. `usage.speculation` counts the
request's `accepted` and `rejected` drafts. Errors have OpenAI's shape; in a stream, an error is the
last event before `[DONE]`.
"""

import time

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from specrelease_api.drill import DRILL_PATH
from specrelease_api.outcomes import Ending
from specrelease_api.wire import Json
from specrelease_pod.control.state import PodState
from specrelease_pod.governor.requests import RequestRecord
from specrelease_pod.serving.access import trace
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import ApiError, too_large, unavailable
from specrelease_pod.serving.keys import Keys
from specrelease_pod.serving.listening import close_after, explain, refuse
from specrelease_runtime.server.completions import Completions
from specrelease_runtime.server.drills import Drills
from specrelease_runtime.server.metrics import Metrics
from specrelease_runtime.server.options import ChatOptions, CompletionOptions
from specrelease_runtime.server.process import EngineProcess

_OPTIONS: dict[str, type[CompletionOptions | ChatOptions]] = {
    "/v1/completions": CompletionOptions,
    "/v1/chat/completions": ChatOptions,
}
KEYLESS = ("/health", "/metrics", DRILL_PATH)
_ENDING = web.RequestKey("ending", Ending)


class Routes:
    def __init__(
        self,
        config: Config,
        state: PodState,
        metrics: Metrics,
        engine: EngineProcess,
        drills: Drills,
    ) -> None:
        self.completions: Completions | None = None
        """Set while the engine can serve."""
        self.unavailable = "the model is loading"
        self.last_arrival = 0.0
        """Of a client's request. Probes and scrapes do not count."""
        self._config = config
        self._keys = Keys(config, metrics.requests)
        self._state = state
        self._metrics = metrics
        self._engine = engine
        self._drills = drills
        self._started = int(time.time())

    def app(self) -> web.Application:
        app = web.Application(
            client_max_size=self._config.max_body_bytes, middlewares=[self._guard]
        )
        app.on_response_prepare.append(self._close_if_due)
        trace(app, logs=self._config.access_log)
        for path in _OPTIONS:
            app.router.add_post(path, self._complete)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._scrape)
        app.router.add_get("/disables", self._disables)
        app.router.add_get("/decisions", self._decisions)
        app.router.add_get("/decisions/{id}", self._decision)
        if self._config.control is None:  # A release's is for those who may read the release.
            app.router.add_get("/bundle", self._bundle)
        app.router.add_post(DRILL_PATH, self._drills.answer)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        ending = request[_ENDING] = Ending()
        arrived = time.monotonic()
        try:
            if request.path not in KEYLESS:
                self.last_arrival = arrived
                self._keys.check(request)
            return await handler(request)
        except Exception as error:
            refusal = explain(error, self._config)
            ending.note(refusal.status)
            return refuse(refusal)
        finally:
            if request.method == "POST" and request.path in _OPTIONS:
                self._count(ending, arrived)

    def _count(self, ending: Ending, arrived: float) -> None:
        self._metrics.requests.count(ending)
        self._state.outcomes[ending.outcome] += 1
        if self._engine.ready:
            self._engine.send(RequestRecord(ending.outcome, arrived, time.monotonic()))

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        """OpenAI's, whole or streamed."""
        self._state.open_streams += 1
        try:
            if (http.content_length or 0) > self._config.max_body_bytes:
                raise too_large(self._config.max_body_bytes)
            return await self._available().answer(http, _OPTIONS[http.path], http[_ENDING])
        finally:
            self._state.open_streams -= 1

    async def _models(self, http: web.Request) -> web.Response:
        """The served names."""
        cards = [self._card(name) for name in self._config.model_names]
        return web.json_response({"object": "list", "data": cards})

    async def _model(self, http: web.Request) -> web.Response:
        """One of the served names."""
        if http.match_info["name"] not in self._config.model_names:
            raise ApiError(404, "model_not_found", "this server has no such model", "model")
        return web.json_response(self._card(http.match_info["name"]))

    async def _health(self, http: web.Request) -> web.Response:
        """503 until the target is loaded, and once the engine has died or hangs."""
        self._available()
        return web.json_response({"status": "ok"})

    async def _scrape(self, http: web.Request) -> web.Response:
        """Prometheus metrics."""
        body = generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _bundle(self, http: web.Request) -> web.Response:
        """What `specrelease serve` runs, for `evaluate`. A release's pods do not have it."""
        return web.json_response(self._config.bundle.to_json())

    async def _disables(self, http: web.Request) -> web.Response:
        """The latest disable of each reason. Under `serve`, this and the log are the record."""
        return web.json_response([disable.to_json() for disable in self._state.last_disables])

    async def _decisions(self, http: web.Request) -> web.Response:
        """The depth controller's latest decisions."""
        self._available()
        return web.json_response(await self._engine.recall(None))

    async def _decision(self, http: web.Request) -> web.Response:
        """One decision, while it is recent or one of the pod's disables names it."""
        self._available()
        if not (records := await self._engine.recall(http.match_info["id"])):
            raise ApiError(404, "decision_not_found", "this server's log has no such decision")
        return web.json_response(records[0])

    async def _close_if_due(self, http: web.Request, response: web.StreamResponse) -> None:
        close_after(response, leaving=self._state.terminating)

    def _available(self) -> Completions:
        if self.completions is None:
            raise unavailable(self.unavailable)
        return self.completions

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "specrelease"}

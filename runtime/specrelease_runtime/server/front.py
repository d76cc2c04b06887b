"""The front process from start to exit.

On SIGTERM the server keeps accepting, with `Connection: close`, and exits when no request is open
and none has come for two seconds, or in a pod `SPECRELEASE_PROXY_LAG_SECONDS`. Ctrl-C waits only
for open requests, and a second one exits at once. If the engine process dies, open requests get an
error and the server exits ten seconds later.
"""

import asyncio
import contextlib
import logging
import signal
import time
from pathlib import Path

import uvloop

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.control import Directive, LocalDisable, Report
from specrelease_api.ladder import Rung
from specrelease_api.logs import log_release
from specrelease_pod.control.disables import Disables
from specrelease_pod.control.port import listen_for_operator
from specrelease_pod.control.state import PodState
from specrelease_pod.sealing.progress import detached
from specrelease_pod.serving import background
from specrelease_pod.serving.chat import TextError
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.listening import FatalError, listen, prepare
from specrelease_runtime.certify.prompts import PROMPTS
from specrelease_runtime.engine.round import Round
from specrelease_runtime.kernels.build import kernel_build
from specrelease_runtime.link import Direct, EngineStart, Fatal, Ready, Status
from specrelease_runtime.server.admission import Admission
from specrelease_runtime.server.completions import Completions
from specrelease_runtime.server.drills import Drills
from specrelease_runtime.server.metrics import Metrics
from specrelease_runtime.server.process import EngineProcess
from specrelease_runtime.server.routes import Routes
from specrelease_runtime.server.standalone import Standalone
from specrelease_runtime.server.text import Text
from specrelease_runtime.server.workloads import WorkloadReader

# Long enough for a probe and the operator to see why, before the container restarts.
UNHEALTHY_SECONDS = 10.0
_POLL_SECONDS = 0.05

_log = logging.getLogger(__name__)


def run(config: Config) -> None:
    """Serve until a signal has drained the server. Raises FatalError."""
    prepare(config)
    uvloop.run(_run(config))


async def _run(config: Config) -> None:
    async with contextlib.AsyncExitStack() as stack:
        engine = await EngineProcess.spawn()
        stack.push_async_callback(engine.stop)
        front = _Front(config, engine)
        if control := config.control:
            await listen_for_operator(stack, config.host, control, front.state, front.obey)
        await listen(stack, front.routes.app(), config.host, config.port)
        await background.until_one_ends(
            {
                "serving": front.serve(),
                "draining": front.drain(),
                "the watch for a hang": engine.end_if_hung(config.hang_seconds),
            }
        )


class _Front:
    def __init__(self, config: Config, engine: EngineProcess) -> None:
        self._config = config
        self._engine = engine
        self._disables = Disables(config.control.state_folder if config.control else None)
        self.state = PodState(release_id(config.bundle), self._disables)
        log_release(self.state.release_id, self._disables.stored.disable_count)
        self._standalone = None if config.control else Standalone(self.state, self.obey, config)
        self._metrics = Metrics(self.state)
        end_drill = self._standalone.end_drill if self._standalone else lambda: None
        self._drills = Drills(config.drill_token, config.bundle, self.state, engine, end_drill)
        self.routes = Routes(config, self.state, self._metrics, engine, self._drills)
        self._completions: Completions | None = None
        self._workloads: WorkloadReader | None = None
        self._signals: asyncio.Queue[int] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, number)

    async def serve(self) -> None:
        """Ends only by raising FatalError."""
        bundle, state = self._config.bundle, self.state
        folder, text = await asyncio.wrap_future(detached(lambda: _prepare(bundle)))
        prompts = tuple(tuple(text.encode(it, add_special_tokens=True)) for it in PROMPTS)
        boot = EngineStart(
            bundle=bundle,
            folder=folder,
            vocabulary=text.vocabulary,
            boot_id=state.boot_id,
            disables=self._disables.stored,
            certification_prompts=prompts,
            allows_drills=bool(self._config.drill_token),
            for_grammars=text.for_grammars,
        )
        self._engine.boot(boot)
        async for event in self._engine.events():
            self._drills.observe(event)
            match event:
                case Round():
                    self._metrics.observe_round(event)
                case Status():
                    self._metrics.observe_status(event)
                    self._confirm(event.report)
                case Ready():
                    self._become_ready(event, text)
                case Fatal(message):
                    await self._fail(message)

    async def drain(self) -> None:
        """Returns when a signal has come and clients have gone, or at a second Ctrl-C."""
        quiet = self._config.proxy_lag_seconds * (await self._signals.get() == signal.SIGTERM)
        self.routes.last_arrival = time.monotonic()
        self.state.terminate()
        _log.info("draining %d open requests", self.state.open_streams)
        while self.state.open_streams or time.monotonic() < self.routes.last_arrival + quiet:
            with contextlib.suppress(TimeoutError):
                if await asyncio.wait_for(self._signals.get(), _POLL_SECONDS) == signal.SIGINT:
                    return

    def obey(self, directive: Directive) -> None:
        self._engine.send(Direct(directive, time.monotonic()))
        if directive.seen:
            self._metrics.requests.limit(directive.latency_limits)
            self._drills.directive = directive
        if self._workloads:
            self._workloads.follow(directive.grant)

    def _become_ready(self, ready: Ready, text: Text) -> None:
        state, limits = self.state, ready.limits
        self._metrics.graph_rows = ready.graph_rows
        self._completions = Completions(
            self._config, state.release_id, text, limits, self._engine, self._metrics
        )
        _log.info(
            "loaded release %s on %s: a context of %d tokens and a batch of %d",
            *(state.release_id, ready.hardware, limits.max_context, limits.max_batch),
        )
        if not ready.row_invariant:
            _log.warning("these kernels are not row-invariant, so output may vary with the batch")
        if self._standalone:
            self._standalone.enable()
        else:
            admission = Admission(self._config, state.release_id, text, limits)
            self._workloads = WorkloadReader(admission, self._engine.send)
            self._open()

    def _confirm(self, report: Report) -> None:
        before = self.state.report
        self.state.confirm(report)
        log_release(self.state.release_id, self._disables.stored.disable_count)
        for disable in report.disables:
            _tell_of(disable)
        if self._standalone:
            self._standalone.keep_latches(report)
        if self.routes.completions is None:
            # With no operator to tell, a proposer that will not load is a failure to start.
            if report.obstacle:
                raise FatalError(report.obstacle)
            # A fault in the first profile latches it, and then it serves at K=0.
            if report.rung is Rung.ENABLED or any(it.lowers for it in report.disables):
                self._open()
            return
        if report.rung is not before.rung:
            _log.info("now at %s", report.rung)
        if report.obstacle and report.obstacle != before.obstacle:
            _log.error("%s", report.obstacle)

    def _open(self) -> None:
        self.routes.completions = self._completions
        _log.info("serving on %s port %d", self._config.host or "every address,", self._config.port)

    async def _fail(self, message: str) -> None:
        had_started = self.routes.completions is not None
        self.routes.completions, self.routes.unavailable = None, "the engine has stopped"
        self.state.lose_engine(message)
        if had_started:
            _log.error("%s", message)
            await asyncio.sleep(UNHEALTHY_SECONDS)
        raise FatalError(message)


def _tell_of(disable: LocalDisable) -> None:
    cause = disable.cause
    if disable.lowers:
        fields = {"failureEpoch": disable.number, "disable": disable.to_json()}
        _log.error(
            "disabled for %s: %s", cause.reason_code, cause.message, extra={"fields": fields}
        )
    else:
        _log.info("at K=0 for %s: %s", cause.reason_code, cause.message)


def _prepare(bundle: Bundle) -> tuple[Path, Text]:
    # Slow to import, and the control port should not wait for it.
    from specrelease_pod.sealing.sources import SourceError, fetch_target

    if (sealed := bundle.runtime.kernel_build) not in (None, found := kernel_build()):
        raise FatalError(f"the bundle was sealed with kernels {sealed}, but these are {found}")
    try:
        folder = fetch_target(bundle)
        return folder, Text(folder)
    except (SourceError, TextError) as error:
        raise FatalError(str(error)) from error

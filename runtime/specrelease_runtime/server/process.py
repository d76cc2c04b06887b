"""The front's handle on the engine process."""

import asyncio
import contextlib
import itertools
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence

from specrelease_api.wire import Json
from specrelease_pod.serving.hang import Pulse, until_hung
from specrelease_runtime.engine.request import Finish, Output, Request
from specrelease_runtime.engine.round import Round
from specrelease_runtime.link import (
    HEADER,
    Cancel,
    EngineStart,
    Event,
    Fatal,
    Instruction,
    Ping,
    Ready,
    Recall,
    Recalled,
    Submit,
    encode,
    unpickle_event,
)
from specrelease_runtime.server.activity import activity_of

# Each directive says all that should be true, so the oldest are of no use to a loading engine.
_MOST_HELD = 8


class EngineProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.ready: Ready | None = None
        """Set from when the target is loaded until the process ends."""
        self.request_ids = itertools.count()
        self._process = process
        self._reader = reader
        self._writer = writer
        self._held: deque[Instruction] = deque(maxlen=_MOST_HELD)
        self._inboxes: dict[int, asyncio.Queue[Output]] = {}
        self._recalls: deque[asyncio.Queue[Recalled]] = deque()
        self._heard = False
        self._activity: int | None = None
        self._hang: Fatal | None = None

    @classmethod
    async def spawn(cls) -> "EngineProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "specrelease_runtime.worker", str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        return cls(process, *await asyncio.open_unix_connection(sock=ours))

    @property
    def open_requests(self) -> int:
        return len(self._inboxes)

    def boot(self, boot: EngineStart) -> None:
        self._write(boot)

    def send(self, command: Instruction) -> None:
        if self.ready:
            self._write(command)
        else:
            self._held.append(command)

    def _write(self, message: EngineStart | Instruction) -> None:
        # uvloop raises once the socket has closed, and it is for `events` to say why that was.
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    @contextlib.contextmanager
    def submit(
        self, requests: Sequence[Request], arrived: float
    ) -> Iterator[asyncio.Queue[Output]]:
        """The requests' outputs, which wait here for a slow reader. Leaving cancels the rest."""
        inbox: asyncio.Queue[Output] = asyncio.Queue()
        self._inboxes.update({request.id: inbox for request in requests})
        self.send(Submit(tuple(requests), arrived))
        try:
            yield inbox
        finally:
            for request in requests:
                self.cancel(request.id)

    def cancel(self, request_id: int) -> None:
        if self._inboxes.pop(request_id, None):
            self.send(Cancel(request_id))

    async def recall(self, decision_id: str | None) -> tuple[Json, ...]:
        inbox: asyncio.Queue[Recalled] = asyncio.Queue()
        self._recalls.append(inbox)
        self.send(Recall(decision_id))
        return (await inbox.get()).records

    async def events(self) -> AsyncIterator[Event]:
        """Until the process ends, which the last event, a `Fatal`, explains."""
        fatal = None
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while fatal is None:
                (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                event = unpickle_event(await self._reader.readexactly(size))
                if isinstance(event, Fatal):
                    fatal = event
                else:
                    self._dispatch(event)
                    yield event
        self.ready = None
        self._dispatch(Round(tuple(Output(it, finish=Finish.ERROR) for it in self._inboxes)))
        while self._recalls:
            self._dispatch(Recalled(()))
        fatal = fatal or self._hang
        yield fatal or Fatal(f"the engine process ended with status {await self._process.wait()}")

    async def end_if_hung(self, seconds: float) -> None:
        """Then `events` ends as if the process had died. Never returns."""
        self._hang = Fatal(await until_hung(self._feel, seconds))
        # One that waits on a device may not die, and would then keep its socket open.
        self._writer.transport.abort()
        await self.stop()
        await asyncio.Event().wait()

    async def _feel(self) -> Pulse:
        if not self.ready:
            return Pulse.IDLE
        heard, self._heard = self._heard, False
        before, self._activity = self._activity, activity_of(self._process.pid)
        if heard:
            self.send(Ping())
            return Pulse.PROGRESS
        return Pulse.NONE if before is not None and before == self._activity else Pulse.ALIVE

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        self._writer.close()
        await self._process.wait()

    def _dispatch(self, event: Event) -> None:
        self._heard = True
        if isinstance(event, Ready):
            self.ready = event
            while self._held:
                self.send(self._held.popleft())
        elif isinstance(event, Recalled):
            self._recalls.popleft().put_nowait(event)
        elif isinstance(event, Round):
            for output in event.outputs:
                # A request that was cancelled may still have had a round under way.
                if inbox := self._inboxes.get(output.request_id):
                    inbox.put_nowait(output)
                if output.finish:
                    self._inboxes.pop(output.request_id, None)

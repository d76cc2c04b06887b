"""A command running in a container, as the agent holds it."""

import asyncio
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Self

from specrelease_sandbox import linux
from specrelease_sandbox.node.launch import Launch, exit_code


class StartError(Exception):
    pass


class Process:
    def __init__(self, launcher: asyncio.subprocess.Process, launch: Launch, pid: int) -> None:
        self._launcher, self._launch, self._pid = launcher, launch, pid
        self.started_at = time.monotonic()
        self._handle: int | None = None
        with suppress(ProcessLookupError):
            self._handle = linux.open_process(pid)

    @classmethod
    async def start(cls, launch: Launch) -> Self:
        ours, theirs = socket.socketpair()
        reports, connection = await asyncio.open_connection(sock=ours)
        with closing(connection):
            with theirs:
                launcher = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "specrelease_sandbox.node.launch"),
                    str(theirs.fileno()),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                    pass_fds=(theirs.fileno(), launch.network_fd),
                )
            assert launcher.stdin
            launcher.stdin.write(json.dumps(launch._asdict()).encode())
            launcher.stdin.close()
            pid, _, failure = (await reports.read()).decode().partition("\n")
        if failure or not pid:
            output, _ = await launcher.communicate()
            raise StartError(failure or output.decode(errors="replace")[-500:])
        return cls(launcher, launch, int(pid))

    async def finish(self, on_output: Callable[[bytes], None]) -> int:
        """Pass on all that it prints, and return its exit code."""
        assert self._launcher.stdout
        try:
            while output := await self._launcher.stdout.read(1 << 16):
                on_output(output)
            return exit_code(await self._launcher.wait())
        finally:
            if self._launcher.returncode is None:
                with suppress(ProcessLookupError):
                    self._launcher.kill()
            if self._handle is not None:
                os.close(self._handle)
                self._handle = None

    def signal(self, number: int) -> None:
        if self._handle is not None:
            with suppress(ProcessLookupError):
                linux.signal_process(self._handle, number)

    async def run_beside(self, command: list[str]) -> int:
        """Run another command in this one's container, and return its exit code."""
        process = await self.start(self._launch._replace(command=command, beside=self._pid))
        return await process.finish(lambda _: None)

"""Telling an engine that hangs from one that is slow.

An engine that hangs is treated as dead: a line is logged, open requests get an error, and `/health`
fails until the container has been restarted. Nothing is watched while the model loads.
`SPECRELEASE_HANG_SECONDS` scales all of these times.
"""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum, auto

_LOOKS = 3


class Pulse(Enum):
    """What an engine has shown since the last look."""

    PROGRESS = auto()
    IDLE = auto()
    """Nothing waits for it. That clears nothing, or clients that give up would hide a hang."""
    NONE = auto()
    """No sign of life: it is stopped, or deadlocked."""
    ALIVE = auto()
    """It runs, and nothing comes of it. So would a long step, or a wait for a lost device."""
    IN_A_STEP = auto()
    """Likewise, where one step may be a whole prompt."""


PATIENCE = {Pulse.NONE: 1, Pulse.ALIVE: 20, Pulse.IN_A_STEP: 60}


async def until_hung(feel: Callable[[], Awaitable[Pulse]], seconds: float) -> str:
    """Returns why. It counts looks and not time, so a pod that was frozen whole loses only one."""
    stalled = lifeless = 0
    while True:
        await asyncio.sleep(seconds / _LOOKS)
        if (pulse := await feel()) is Pulse.IDLE:
            continue
        stalled = 0 if pulse is Pulse.PROGRESS else stalled + 1
        lifeless = lifeless + 1 if pulse is Pulse.NONE else 0
        looks, lack = (lifeless, "sign of life") if lifeless else (stalled, "progress")
        if looks and looks >= _LOOKS * PATIENCE[pulse]:
            return f"the engine hangs: it has shown no {lack} for {seconds * looks / _LOOKS:g} s"

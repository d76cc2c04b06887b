import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from specrelease_api.bundle import Bundle
from specrelease_api.outcomes import Ending
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import ApiError
from specrelease_runtime.engine.settings import Limits
from specrelease_runtime.server.completions import Completions
from specrelease_runtime.server.options import CompletionOptions
from specrelease_runtime.server.text import Text
from tests.api.samples import BUNDLE
from tests.runtime.pods import eventually

LIMITS = Limits(259, 1, max_context=4000, prefill_rows=8, kv_tokens=4000, kv_tokens_needed=4000)


async def test_prompts_hold_places_in_the_queue_while_they_are_tokenized(target_folder):
    text, began, go_on = Text(target_folder), threading.Event(), threading.Event()
    encode = text.encode
    text.encode = lambda it, **how: began.set() or (go_on.wait(30) and encode(it, **how))
    config = Config(Bundle.model_validate(BUNDLE), None, 0, max_queue=1)
    idle = SimpleNamespace(ready=True, open_requests=0)
    completions = Completions(config, "id", text, LIMITS, idle, None)

    async def status(prompt):
        body = json.dumps({"prompt": prompt}).encode()
        http = SimpleNamespace(read=lambda: asyncio.sleep(0, body))
        with pytest.raises(ApiError) as raised:
            await completions.answer(http, CompletionOptions, Ending())
        return raised.value.status

    async def has_room():
        return await status([]) == 400

    leaving = asyncio.create_task(status(["x" * 5000] * 2))
    await asyncio.to_thread(began.wait, 30)
    assert await status([]) == 429
    leaving.cancel()
    await asyncio.wait([leaving])
    assert await status([]) == 429
    go_on.set()
    await eventually(has_room)

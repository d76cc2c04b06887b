"""What every pod promises, tried on each engine that can run here.

`every_pod` has the promises of all engines, and `switching` those of engines that are switched
live. An engine's test file imports them, and gives the fixture `started`: its pod, as real
processes. So each engine starts once. vLLM's file is `tests/vllm/test_conformance.py`.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"tests.conformance.{it}" for it in ("client", "every_pod", "outcomes", "switching"))
)

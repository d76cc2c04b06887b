"""What the engines' pods have in common: a tiny target, their variables, and the agent."""

import json
import sys

from specrelease_api import pod
from specrelease_pod.agent.special_tokens import special_tokens
from specrelease_pod.serving import config
from tests.pod.agent.models import write_ascii_checkpoint
from tests.runtime.pods import Pod, free_ports

NAME, KEYS = "chat", ("first-key", "second-key")
BATCH = 4
CONTEXT = 32768  # A stream can stay open for as long as any test needs it to.
MOST_BYTES = 2 * CONTEXT
LIMITS = {"maxBatch": BATCH, "maxContext": CONTEXT}
ENV = {
    pod.SERVED_NAMES_VARIABLE: json.dumps([NAME]),
    config.API_KEY_VARIABLE: "\n".join(KEYS),
    config.ACCESS_LOG_VARIABLE: "true",
    config.MAX_BODY_VARIABLE: str(MOST_BYTES),
    config.HANG_VARIABLE: "600",
}
# A pod has a network of its own, and so a fixed port for its engine.
_AGENT = """
from specrelease_api import pod
pod.ENGINE_PORT = {}
import specrelease_pod.agent.__main__
"""


def write_target(folder):
    """With few characters its output repeats, so n-grams draft. vLLM is built for this head."""
    shape = {"head_dim": 64, "max_position_embeddings": CONTEXT}
    return write_ascii_checkpoint(folder / "target", characters=16, **shape)


def agent(bundle, folder, engine_port, env):
    (folder / pod.SPECIAL_TOKENS_FILE).write_text(json.dumps(special_tokens(bundle)))
    (port,) = free_ports(1)
    program = sys.executable, "-c", _AGENT.format(engine_port), "--kubelet-port", str(port)
    return Pod(bundle, folder, ENV | env, program)

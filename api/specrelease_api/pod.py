"""What the operator and a runtime image agree on.

An image is frozen with its revision while the operator is upgraded, so nothing here may change.
"""

import hashlib

IMAGE_GENERATION = 2
"""Of an image built from this code. Its sealing Job writes it into each seal."""

SERVE_COMMAND = ("python", "-m", "specrelease_runtime.pod")
SEAL_COMMAND = ("python", "-m", "specrelease_runtime.sealing")
"""In every image, since it runs before a seal says which generation the image is of."""
AGENT_COMMAND = ("python", "-m", "specrelease_pod.agent")
STAGE_COMMAND = ("python", "-m", "specrelease_pod.agent.stage")
FIRST_AGENT_COMMAND = ("python", "-m", "specrelease_runtime.agent")
FIRST_STAGE_COMMAND = ("python", "-m", "specrelease_runtime.agent.stage")
"""These two are for seals of the first generation."""

HTTP_PORT = 8000
CONTROL_PORT = 8001
KUBELET_PORT = 8004
"""An agent's, for the kubelet, which has no certificate to show at the control port."""

ENGINE_HOST, ENGINE_PORT = "127.0.0.1", 8002
"""Where a stock engine listens, for its agent alone."""
READY_PATH, DRAINED_PATH = "/ready", "/drained"
"""On an agent's port for the kubelet. In the first generation, on its control port."""
MODELS_FOLDER = "/tmp/specrelease-models"
DRAFT_FOLDER = f"{MODELS_FOLDER}/draft"
SPECIAL_TOKENS_FILE = "special-tokens.json"
"""In the state folder, from the init container to the agent."""

SEAL_FILE = "/etc/specrelease/bundle.json"
IDENTITY_FOLDER = "/etc/specrelease-identity"
CERTIFICATE_FILE, KEY_FILE = "tls.crt", "tls.key"
STATE_FOLDER = "/var/run/specrelease"
SERVING_FILE, HOOK_FILE = "serving", "hook"
"""In the state folder: until the agent has drained, and while the user's preStop hook runs."""
TERMINATION_FILE = "/dev/termination-log"
SHIM_FAILED = "its shim failed with "
"""How an engine's last words begin, if that is why it did not start."""

BUNDLE_VARIABLE = "SPECRELEASE_BUNDLE"
"""The sealing Job's input."""
SERVED_NAMES_VARIABLE = "SPECRELEASE_SERVED_MODEL_NAMES"
"""A JSON list of the names that requests may give as `model`, beside the target's own."""
SPECULATIVE_VARIABLE = "SPECRELEASE_SPECULATIVE"
"""Set in the pods whose stock engine speculates."""
SHIM_VARIABLE, SHIM_FOLDER = "SPECRELEASE_SHIM_FOLDER", f"{STATE_FOLDER}/shim"
"""Set in the pods whose stock engine has a shim. The folder has its code and its socket."""
LEADER_VARIABLE, RANK_VARIABLE = "LWS_LEADER_ADDRESS", "LWS_WORKER_INDEX"
GROUP_SIZE_VARIABLE = "LWS_GROUP_SIZE"
GROUP_VARIABLES = (LEADER_VARIABLE, RANK_VARIABLE, GROUP_SIZE_VARIABLE)
"""LeaderWorkerSet sets them in every container of a group."""
DEVICE_VARIABLE = "SPECRELEASE_DEVICE"
"""`cuda` in the pods that ask for an NVIDIA GPU, which then never serve on the CPU."""
OPERATOR_VARIABLE = "SPECRELEASE_OPERATOR_CERTIFICATE"
"""In PEM, the only certificate that the control port accepts."""
TOKEN_HASH_VARIABLE = "SPECRELEASE_CONTROL_TOKEN_SHA256"
"""What the first generation has instead."""


def token_hash(token: str) -> str:
    """What a pod keeps in place of a token that it must recognise."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()

"""Stock engines: servers that are not ours."""

from specrelease_api.bundle import Bundle
from specrelease_api.engines.driver import Driver
from specrelease_api.engines.llama_cpp import LlamaCpp
from specrelease_api.engines.sglang import Sglang
from specrelease_api.engines.vllm import Vllm

DRIVERS: dict[str, Driver] = {"vllm": Vllm(), "sglang": Sglang(), "llama.cpp": LlamaCpp()}


def driver_of(bundle: Bundle) -> Driver:
    return DRIVERS[bundle.runtime.engine]

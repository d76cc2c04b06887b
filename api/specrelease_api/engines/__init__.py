"""Stock engines: servers that are not ours."""

from specrelease_api.bundle import Bundle, WantedControl
from specrelease_api.engines.driver import Driver
from specrelease_api.engines.llama_cpp import LlamaCpp
from specrelease_api.engines.sglang import Sglang
from specrelease_api.engines.tensorrt_llm import TensorrtLlm
from specrelease_api.engines.vllm import Vllm

DRIVERS: dict[str, Driver] = {
    "vllm": Vllm(),
    "sglang": Sglang(),
    "llama.cpp": LlamaCpp(),
    "tensorrt-llm": TensorrtLlm(),
}


def driver_of(bundle: Bundle) -> Driver:
    return DRIVERS[bundle.runtime.engine]


def with_control(bundle: Bundle) -> Bundle:
    """For its seal, so that no later driver changes which pods it has."""
    driver, wanted = driver_of(bundle), bundle.runtime.control
    if bundle.is_sealed_file or wanted in (WantedControl.LIVE, WantedControl.RESTART):
        return bundle
    if driver.shim and bundle.speculates:
        wanted = WantedControl.RESTART if driver.why_not_live(bundle) else WantedControl.AUTO
    elif wanted:
        wanted = WantedControl.RESTART
    return bundle.replace(runtime=bundle.runtime.replace(control=wanted))

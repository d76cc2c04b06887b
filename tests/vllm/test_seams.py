"""What the shim relies on, in the source of each version that it knows. Only 0.33 runs here."""

import ast
import re
import subprocess
import sys
import zipfile

import pytest

from hack.support import ROOT
from specrelease_api.engines import DRIVERS
from specrelease_sandbox import programs

CONSTANTS = {
    it.targets[0].id: ast.literal_eval(it.value)
    for path in (ROOT / "pod/specrelease_pod/shim").glob("vllm_*.py")
    for it in ast.parse(path.read_text()).body
    if isinstance(it, ast.Assign) and isinstance(it.value, ast.Tuple)
}
SEAMS = {
    "v1/core/sched/scheduler.py": [
        *(rf"def {name}\(" for name in CONSTANTS["WRAPPED"]),
        *(rf"self\.{name}(: [^=\n]+)? = " for name in CONSTANTS["READ"]),
        r"num_spec_tokens_to_schedule = self\.dynamic_sd_lookup\[\s*len\(num_scheduled_tokens\)",
        r"spec_token_ids = request\.spec_token_ids\n",
        # With a lookup, it pads no request with drafts of its own.
        r"self\.num_spec_tokens > 0 and self\.dynamic_sd_lookup is None",
    ],
    "v1/core/sched/async_scheduler.py": [
        r"\[\s*-1\s*\] \* scheduler_output\.num_spec_tokens_to_schedule"
    ],
    # With slots, a plan could not carry the word to skip the proposer.
    "v1/core/sched/output.py": [r"@dataclass\nclass SchedulerOutput:"],
    # Nor could an output that is still on the device be made to tell the proposer's time.
    "v1/outputs.py": [r"class AsyncModelRunnerOutput\(ABC\):\n    @abstractmethod"],
    "v1/worker/gpu/async_utils.py": [r"class AsyncOutput\(", r"def get_output\(self\)"],
    "v1/engine/core.py": [
        r"= Scheduler\(\s*vllm_config=",
        r"update_from_output\(\s*\w+, \w+\s*\)",
        r'logger\.exception\("EngineCore failed to start',
    ],
    "v1/executor/multiproc_executor.py": [r'logger\.exception\("WorkerProc failed to start'],
    "v1/worker/gpu_worker.py": [r"self\.model_runner\.sample_tokens\("],
    "v1/request.py": [r"FINISHED_ERROR = ", r"self\.lora_request = "],
    "lora/request.py": [r"lora_name: str"],
    "v1/worker/worker_base.py": [r'"init_worker_extension"', r"self\.rank = "],
    "v1/worker/gpu/model_runner.py": [
        *(rf"def {name}\(" for name in ("sample_tokens", "get_model", "get_draft_model")),
        *(rf"self\.{name} = " for name in ("device", "vllm_config")),
        r"self\.speculator = init_speculator\(",
        r"draft_tokens = self\.speculator\.propose\(\s*input_batch,",
        r"draft_tokens\[:, num_spec_tokens:\] = -1\n"
        r"\s*self\.req_states\.draft_tokens\[input_batch\.idx_mapping\] = draft_tokens",
    ],
    "config/speculative.py": [r"num_speculative_tokens_per_batch_size: list\[tuple\[int, int, int"],
    "config/compilation.py": [r"def has_full_cudagraphs\(", r"self\.cudagraph_mode = cudagraph_m"],
    # What else may own a proposer's weights.
    "config/model.py": ["enable_sleep_mode: ", "enable_cumem_allocator: "],
    "config/parallel.py": ["enable_eplb: ", "world_size: "],
    "config/offload.py": ["uva: ", "cpu_offload_gb: ", "prefetch: ", "offload_group_size: "],
    "config/vllm.py": ["offload_config: ", "weight_transfer_config: "],
    "engine/arg_utils.py": [f'"{it}"' for it in DRIVERS["vllm"].shim[::2]],
}


def wheel(version):
    def download(folder):
        options = ["--no-deps", "--only-binary=:all:", "--python-version=3.12", f"--dest={folder}"]
        pip = [sys.executable, "-m", "pip", "download", "--platform=manylinux_2_28_x86_64"]
        subprocess.run([*pip, *options, f"vllm=={version}.0"], check=True)

    folder = programs.once(programs.folder(("wheel of vllm", version)), download).parent
    return zipfile.ZipFile(next(folder.glob("*.whl")))


@pytest.mark.parametrize("version", CONSTANTS["VERSIONS"])
def test_each_seam_is_there(version):
    with wheel(version) as source:
        texts = {path: source.read(f"vllm/{path}").decode() for path in SEAMS}
    assert not [
        (path, it) for path in SEAMS for it in SEAMS[path] if not re.search(it, texts[path])
    ]


def test_the_default_image_is_of_a_version_that_the_shim_knows():
    assert DRIVERS["vllm"].version.rpartition(".")[0] in CONSTANTS["VERSIONS"]

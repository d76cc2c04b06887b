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

SHIM = ast.parse((ROOT / "pod/specrelease_pod/shim/vllm.py").read_text())
CONSTANTS = {
    it.targets[0].id: ast.literal_eval(it.value) for it in SHIM.body if isinstance(it, ast.Assign)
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
    "v1/engine/core.py": [r"= Scheduler\(\s*vllm_config=", r"update_from_output\(\s*\w+, \w+\s*\)"],
    "v1/request.py": [r"FINISHED_ERROR = ", r"self\.lora_request = "],
    "lora/request.py": [r"lora_name: str"],
    "v1/worker/worker_base.py": [r'"init_worker_extension"'],
    "v1/worker/gpu/model_runner.py": [
        r"self\.speculator = init_speculator\(",
        r"draft_tokens = self\.speculator\.propose\(\s*input_batch,",
        r"draft_tokens\[:, num_spec_tokens:\] = -1\n"
        r"\s*self\.req_states\.draft_tokens\[input_batch\.idx_mapping\] = draft_tokens",
    ],
    "config/speculative.py": [r"num_speculative_tokens_per_batch_size: list\[tuple\[int, int, int"],
    "config/compilation.py": [r"def has_full_cudagraphs\("],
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

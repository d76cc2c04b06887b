import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "engine.step engine.rescore proposers.draft proposers.eagle3 proposers.ngram",
            "llguidance pydantic specrelease_api",
        ),
        ("server.front engine.scheduler", "torch transformers"),
    ],
)
def test_the_engine_needs_no_pydantic_and_the_front_no_torch(modules, absent):
    imports = "".join(f"import specrelease_runtime.{module}\n" for module in modules.split())
    script = f"import sys\nsys.modules.update(dict.fromkeys({absent.split()}))\n{imports}"
    subprocess.run([sys.executable, "-c", script], check=True)

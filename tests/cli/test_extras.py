import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "missing", "extra"),
    [
        (["serve", "--target", "any"], "torch", "runtime"),
        (["profile", "--target", "any"], "matplotlib", "runtime"),
        (["evaluate", "--baseline", "a", "--candidate", "b"], "matplotlib", "plots"),
        (["sandbox", "up"], "rattler", "sandbox"),
    ],
)
def test_a_verb_names_the_extra_that_it_lacks_before_it_starts(arguments, missing, extra, tmp_path):
    script = f"import sys; sys.modules['{missing}'] = None\n"
    script += "from specrelease_cli.main import app; app()"
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, f'pip install ".[{extra}]"' in result.stderr) == (1, True)
    assert not list(tmp_path.iterdir())

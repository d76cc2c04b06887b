import subprocess
import sys

import pytest

from specrelease_sandbox.cluster import Sandbox
from specrelease_sandbox.support import UnsupportedMachineError

# The limit is set inside a user namespace of the test's own, and holds only there.
RESTRICTED = """
from pathlib import Path
from specrelease_sandbox import linux

linux.become(0, 0)
Path("/proc/sys/user/max_user_namespaces").write_text("0")

from specrelease_cli.main import app

app(["sandbox", "up"])
"""


def test_on_macos_one_message_says_why_and_how_to_use_another_cluster(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UnsupportedMachineError, match=r"(?s)this is darwin.*helm upgrade"):
        Sandbox(tmp_path).up(None, detach=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.cluster
def test_where_namespaces_are_restricted_the_message_names_the_setting(monkeypatch, tmp_path):
    monkeypatch.setenv("SPECRELEASE_SANDBOX", str(tmp_path))
    result = subprocess.run([sys.executable, "-c", RESTRICTED], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("The sandbox cannot run here")
    assert "sysctl user.max_user_namespaces is 0" in result.stderr

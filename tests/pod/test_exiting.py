import signal
import subprocess
import sys

import pytest

# As a container's first process, it starts out deaf. The signal comes at the first slow import.
SIGNALLED_WHILE_IMPORTING = """
import os, runpy, signal, sys
signal.signal({number}, signal.SIG_IGN)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == {slow!r}:
        signal.raise_signal({number})
        os._exit(9)

sys.addaudithook(interrupt)
{start}
"""
POD = "runpy.run_module('specrelease_runtime.pod', run_name='__main__')"
SERVE = "from specrelease_cli.main import app; app(['serve', '--target', './absent'])"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    ("start", "slow"), [(POD, "pydantic"), (SERVE, "specrelease_api")], ids=["pod", "serve"]
)
def test_a_signal_during_the_first_imports_ends_the_process(start, slow, number):
    script = SIGNALLED_WHILE_IMPORTING.format(number=int(number), start=start, slow=slow)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")

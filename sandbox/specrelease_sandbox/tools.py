"""Running kubectl and helm against the sandbox, and never against another cluster."""

import os
import subprocess

from specrelease_sandbox import linux
from specrelease_sandbox.errors import SandboxError
from specrelease_sandbox.home import Home

TOOLS = ("helm", "kubectl")


def run_tool(home: Home, tool: str, *arguments: str, stdin: str = "") -> str:
    # The caller's environment stays out: HELM_KUBEAPISERVER and its like outrank KUBECONFIG.
    result = subprocess.run(
        [home.tools / tool, *arguments],
        env={"KUBECONFIG": str(home.kubeconfig), "HOME": str(home.run), "PATH": os.defpath},
        input=stdin,
        capture_output=True,
        text=True,
        preexec_fn=linux.die_with_parent,
    )
    if result.returncode:
        raise SandboxError(f"{tool} {arguments[0]} failed: {result.stderr.strip()}")
    return result.stdout

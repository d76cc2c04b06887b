"""The released version, installed from git history beside the code under test."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

COMMIT = "00a0e70"
ROOT = Path(__file__).parents[2]
CLI = (sys.executable, "-P", "-c", "from specrelease_cli.main import app; app()")
# Every Python process that has the old packages on its path says in its log which it would load.
_WITNESS = """
import importlib.util, sys
print("running", importlib.util.find_spec("specrelease_api").origin, file=sys.stderr)
"""


@dataclass(frozen=True)
class Version:
    chart: Path
    packages: Path | None = None
    """None for the code under test."""

    @property
    def env(self):
        return {"PYTHONPATH": str(self.packages)} if self.packages else {}

    def run(self, *arguments, env=None, codes=(0,)):
        command, env = [*CLI, *map(str, arguments)], os.environ | self.env | (env or {})
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode in codes, done.stdout + done.stderr
        assert self.packages is None or self.wrote(done.stderr)
        return done

    def wrote(self, log):
        return f"running {self.packages}/" in log


def install():
    folder = ROOT / "build/upgrade" / COMMIT
    source, packages, finished = folder / "source", folder / "packages", folder / "finished"
    if not finished.exists():
        shutil.rmtree(folder, ignore_errors=True)
        source.mkdir(parents=True)
        git = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
        assert not git.returncode, f"{COMMIT} is not in this clone: run git fetch --unshallow"
        subprocess.run(["tar", "-x", "-C", source], input=git.stdout, check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", packages, source], check=True)
        assert any(packages.rglob("_compiled*.so")), "its kernels did not compile"
        (packages / "sitecustomize.py").write_text(_WITNESS)
        finished.touch()
    return Version(source / "charts/specrelease", packages)

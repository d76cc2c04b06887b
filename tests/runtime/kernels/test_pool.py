import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from specrelease_runtime.kernels.c.form import CKernels


def product(kernels):
    x, weight = torch.randn(2, 130, 256, generator=torch.Generator().manual_seed(0))
    matrix = kernels.pack(weight.bfloat16())
    return lambda: kernels.linear(x, matrix)


def test_results_are_the_same_with_far_more_threads_than_cores_and_several_callers(monkeypatch):
    monkeypatch.setenv("SPECRELEASE_THREADS", "1")
    multiply = product(CKernels())
    expected = multiply()
    monkeypatch.setenv("SPECRELEASE_THREADS", "13")
    CKernels()
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda _: torch.equal(multiply(), expected), range(1500)))


def test_a_forked_child_starts_workers_of_its_own():
    script = """
import os, torch
from tests.runtime.kernels.test_pool import CKernels, product
multiply = product(CKernels())
expected = multiply()
if not (child := os.fork()):
    same = torch.equal(multiply(), expected)
    threads = len(os.listdir("/proc/self/task")) if os.path.exists("/proc") else 3
    os._exit(0 if same and threads == 3 else 1)
raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    environment = {**os.environ, "SPECRELEASE_THREADS": "3"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0

"""Builds the C kernels. Where that fails the package still installs, and serves with torch's."""

import os
import runpy
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("runtime/specrelease_runtime/kernels")
digest = runpy.run_path(str(KERNELS / "build.py"))["c_source_digest"]()
# The library calls nothing of Python's, so a release's one wheel is for every version.
FOR_RELEASE = "SPECRELEASE_ABI3" in os.environ

setup(
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if FOR_RELEASE else {},
    ext_modules=[
        Extension(
            "specrelease_runtime.kernels.c._compiled",
            sources=sorted(map(str, KERNELS.glob("c/*.c"))),
            depends=sorted(map(str, KERNELS.glob("c/*.h"))),
            define_macros=[("SOURCE_DIGEST", digest)],
            # Row invariance rests on the compiler neither fusing nor reordering arithmetic.
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-g0",
                "-ffp-contract=off",
                "-fno-fast-math",
                "-fno-math-errno",
                "-fvisibility=hidden",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=not FOR_RELEASE,
            py_limited_api=FOR_RELEASE,
        )
    ],
    # The kernels' identity is a digest of their sources, so those are installed too.
    package_data={"specrelease_runtime.kernels.c": ["*.c", "*.h"]},
)

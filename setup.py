"""Builds the C kernels. Where that fails the package still installs, and serves with torch's."""

import runpy
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("runtime/specrelease_runtime/kernels")
digest = runpy.run_path(str(KERNELS / "build.py"))["c_source_digest"]()

setup(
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
            optional=True,
        )
    ],
    # The kernels' identity is a digest of their sources, so those are installed too.
    package_data={"specrelease_runtime.kernels.c": ["*.c", "*.h"]},
)

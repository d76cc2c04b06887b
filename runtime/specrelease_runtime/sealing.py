"""The sealing Job's entry point, which pins this image's kernels. It needs no torch."""

from specrelease_pod.sealing.job import run
from specrelease_runtime.kernels.build import kernel_build

run(kernel_build())

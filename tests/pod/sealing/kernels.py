"""Sealing, as an image with some build of the kernels would do it."""

from specrelease_pod.sealing import job
from specrelease_pod.sealing import seal as sealing

KERNEL_BUILD = "sha256:" + "c" * 64


def seal(bundle):
    return sealing.seal(bundle, KERNEL_BUILD)


def answer(bundle, *patience, **named):
    return job.answer(bundle, KERNEL_BUILD, *patience, **named)

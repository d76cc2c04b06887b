"""How fast the kernels' threads can read memory."""

import time
from functools import partial

import torch

from specrelease_runtime.kernels.cgroup import thread_count
from specrelease_runtime.kernels.memory import allocate


class Bandwidth:
    """Sampled between the steps that it is compared with, since neighbours on a host move it."""

    def __init__(self, kernels):
        self._data = data = allocate((2**15, 2**12), torch.float32, kernels.device).fill_(1)
        readers = (data.sum, partial(kernels.linear, data[:1], kernels.pack(data)))
        self._seconds, self._samples = dict.fromkeys(readers, 0.0), 0

    def sample(self, settle):
        torch.set_num_threads(thread_count())
        for read in self._seconds:
            settle()
            started = time.perf_counter()
            read()
            read()
            self._seconds[read] += time.perf_counter() - started
        torch.set_num_threads(1)
        self._samples += 2

    @property
    def bytes_per_second(self):
        """By the faster of torch's sum and our own float32 product."""
        return self._samples * self._data.nbytes / min(self._seconds.values())

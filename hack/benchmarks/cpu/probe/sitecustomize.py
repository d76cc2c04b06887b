"""On the PYTHONPATH of a server, this logs when each of its forward passes starts and ends."""

import os
import struct
import sys
import time

if "specrelease_runtime.worker" in sys.orig_argv:
    from specrelease_runtime.model.decoder import Model

    forward, log = Model.forward, os.open(os.environ["FORWARD_LOG"], os.O_WRONLY | os.O_APPEND)

    def timed(*arguments):
        started = time.perf_counter()
        logits = forward(*arguments)
        os.write(log, struct.pack("dd", started, time.perf_counter()))
        return logits

    Model.forward = timed

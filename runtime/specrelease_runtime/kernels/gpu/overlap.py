# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Programmatic dependent launch, with which Hopper starts a kernel before the last one ends."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Call before touching anything that an earlier kernel reads or writes."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()

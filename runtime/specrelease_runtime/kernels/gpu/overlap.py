# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Keeping Hopper's memory busy between kernels.

With programmatic dependent launch a kernel starts before the last one ends. Until its inputs are
ready, it can fetch into the L2 cache what does not depend on them: weights, and earlier keys.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Call before touching anything that an earlier kernel reads or writes."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def start_next(OVERLAP: tl.constexpr, now=True):
    """The next kernel starts once every program has called this or ended."""
    if OVERLAP:  # noqa: SIM102 (Only the outer test is settled when compiling.)
        if now:
            gdc_launch_dependents()


@triton.jit
def prefetch(addresses, size):
    """Fetch `size` bytes from each address, where that is not 0. Both are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [addresses.to(tl.int64), size],
        tl.int32,
        is_pure=False,
        pack=1,
    )

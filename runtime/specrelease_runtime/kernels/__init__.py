"""The arithmetic of the runtime: one interface, with a C, a Triton and a plain torch form.

`interface.Kernels` is the contract and `select.select_kernels` picks a form. This file, `build`,
`noise` and `acceptance` import no torch.
"""

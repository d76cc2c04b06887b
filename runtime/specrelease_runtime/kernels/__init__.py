"""The arithmetic of the runtime: one interface, with C, Triton, cuBLAS and plain torch forms.

`interface.Kernels` is the contract and `select.select_kernels` picks a form. This file, `build`,
`noise` and `acceptance` import no torch.
"""

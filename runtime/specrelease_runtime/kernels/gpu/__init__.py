"""The kernels in Triton, for NVIDIA GPUs."""

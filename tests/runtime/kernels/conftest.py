from tests.runtime.kernels.forms import kernels  # noqa: F401

import re

import pytest

from specrelease_runtime.kernels.c import library
from specrelease_runtime.kernels.select import select_kernels
from tests.runtime.kernels.forms import CUDA


def test_the_default_is_row_invariant_and_its_class_fits_a_label():
    kernels = select_kernels()
    assert (kernels.name, kernels.row_invariant) == ("triton" if CUDA else "c", True)
    assert re.fullmatch("(cpu|cuda)-[a-z0-9-]{1,58}", kernels.hardware_class)


def test_a_library_built_from_other_sources_is_never_used(monkeypatch, caplog):
    monkeypatch.setattr(library, "c_source_digest", lambda: "another")
    library.load_library.cache_clear()
    fallback = select_kernels(device="cpu")
    assert (fallback.name, fallback.row_invariant) == ("reference", False)
    assert "reinstall" in caplog.text
    with pytest.raises(library.LibraryError, match="other sources"):
        select_kernels("c")


@pytest.mark.parametrize("choice", [{"form": "blas"}, {"device": "tpu"}])
def test_an_unknown_form_or_device_is_refused_by_name(choice):
    with pytest.raises(ValueError, match=r"blas|tpu"):
        select_kernels(**choice)

"""The compiled library, and the structures of `kernels.h` as ctypes sees them.

It is a plain shared object, so it builds with no Python or torch headers, and ctypes releases the
GIL for every call.
"""

import ctypes
import importlib.util
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_float, c_int64, c_void_p
from functools import cache

from specrelease_runtime.kernels.build import c_source_digest


class LibraryError(RuntimeError):
    """The C kernels cannot be used here."""


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _each(c_void_p, "data bias scales strays stray_starts") + _each(
        c_int64, "outputs inputs dtype"
    )


class Norm(Structure):
    _fields_ = _each(c_void_p, "scale") + _each(c_float, "epsilon")


class Pages(Structure):
    _fields_ = _each(c_void_p, "keys values") + _each(c_int64, "kv_heads page_size head_dim")


class Rows(Structure):
    _fields_ = (
        *_each(c_void_p, "tokens positions sequences tables wanted"),
        *_each(c_int64, "count table_width wanted_count"),
    )


class Layer(Structure):
    _fields_ = (
        *_each(Norm, "attention_norm query_norm key_norm mlp_norm"),
        *_each(Matrix, "qkv output gate up down"),
        ("pages", Pages),
        ("window", c_int64),
    )


class Decoder(Structure):
    _fields_ = (
        *_each(Matrix, "embedding head"),
        ("norm", Norm),
        ("rope", c_void_p),
        ("layers", POINTER(Layer)),
        ("layer_count", c_int64),
    )


_data, _size = c_void_p, c_int64
_matrix, _norm, _pages, _rows = POINTER(Matrix), POINTER(Norm), POINTER(Pages), POINTER(Rows)


class Form(Structure):
    _fields_ = (
        ("panel", c_int64),
        ("survey", CFUNCTYPE(c_int64, _matrix, _data)),
        ("pack", CFUNCTYPE(None, _matrix, _data)),
        ("embed", CFUNCTYPE(None, _matrix, _data, _size, _data)),
        ("norm", CFUNCTYPE(None, _data, _size, _size, _norm, _data)),
        ("linear", CFUNCTYPE(c_bool, _data, _size, _matrix, _matrix, c_bool, _data)),
        ("rotate", CFUNCTYPE(None, _data, _size, _data, _rows, _pages, _norm, _norm, _data)),
        ("attend", CFUNCTYPE(c_bool, _data, _size, _rows, _pages, _size, _data)),
        ("sample", CFUNCTYPE(None, _data, _size, _size, _size, _data, _data, _data)),
        ("log_softmax", CFUNCTYPE(None, _data, _size, _size, _size, _data)),
    )


@cache
def load_library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(f"{__package__}._compiled")
    if spec is None or spec.origin is None:
        raise LibraryError("the C kernels were not built; reinstall with a C compiler on the PATH")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise LibraryError(f"the C kernels cannot be loaded: {error}") from error
    library.source_digest.restype = c_char_p
    if library.source_digest().decode() != c_source_digest():
        raise LibraryError("the C kernels were built from other sources; reinstall the package")
    library.find_form.restype = POINTER(Form)
    library.noise_bits.argtypes = (c_int64, _size, _data)
    library.forward.argtypes = (POINTER(Form), POINTER(Decoder), _rows, _data)
    library.forward.restype = c_bool
    return library

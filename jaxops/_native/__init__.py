"""The C++ kernels: loading them, and calling them from JAX."""

from jaxops._native.ffi import call, max_workers, scratch
from jaxops._native.loader import native_isa, unavailable_reason

__all__ = ["call", "max_workers", "native_isa", "scratch", "unavailable_reason"]

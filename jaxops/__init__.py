"""Fast, exact fused ops for JAX, and tables of what a program costs."""

from jaxops._native import native_isa

__all__ = ["native_isa"]

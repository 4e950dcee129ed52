"""Layouts and calling conventions of other libraries. None of them is imported."""

from jaxops.interop import cudnn, deepmd, flax, keras, systemml, torch

__all__ = ["cudnn", "deepmd", "flax", "keras", "systemml", "torch"]

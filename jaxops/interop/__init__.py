"""Layouts and calling conventions of other libraries. None of them is imported."""

from jaxops.interop import caffe2, cudnn, deepmd, flax, keras, systemml, torch

__all__ = ["caffe2", "cudnn", "deepmd", "flax", "keras", "systemml", "torch"]

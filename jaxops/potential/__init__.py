"""The se_e2_a Deep Potential, whose embedding networks can be replaced by tables."""

from jaxops.potential.compression import compress
from jaxops.potential.forward import calibrate, energy
from jaxops.potential.model import Model, init

__all__ = ["Model", "calibrate", "compress", "energy", "init"]

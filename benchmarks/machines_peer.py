"""Serves the ops to `benchmarks.machines`, on the instruction set that JAXOPS_ISA names."""

import jax
import numpy as np

from benchmarks.remote import serve
from benchmarks.timing import Side
from benchmarks.workloads import every_op

if __name__ == "__main__":
    ops = every_op(1)

    def op(name):
        return Side(ops[name], lambda out: [np.asarray(leaf) for leaf in jax.tree.leaves(out)])

    serve(op)

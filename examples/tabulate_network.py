"""Replaces a network by a table, and compares the gradient and Hessian with the network's own."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops


def make_network(rng, widths=(1, 25, 50, 100)):
    """An embedding network, from a scalar to 100 values."""
    layers = [
        (rng.normal(size=shape) / np.sqrt(sum(shape)), rng.normal(size=shape[1]))
        for shape in itertools.pairwise(widths)
    ]

    def network(x):
        h = x[None]
        for w, b in layers:
            h = jnp.tanh(h @ w + b)
        return h

    return network


def main():
    """Returns the relative difference in the value, the gradient and the Hessian."""
    rng = np.random.default_rng(0)
    network = make_network(rng)
    table = jaxops.tabulate.build(network, -2.0, 8.0)
    errors = jaxops.tabulate.error(table, network)
    print(
        f"A table of {table.grid.rows} rows is off by at most {errors.value:.0e} in value, "
        f"{errors.slope:.0e} in slope and {errors.curvature:.0e} in curvature."
    )

    # 4 atoms with 12 neighbours each: where to look each one up, and its weight in 4 channels.
    em_x = rng.uniform(-2, 8, (4, 12)).astype(np.float32)
    em = rng.normal(size=(4, 12, 4)).astype(np.float32)

    def by_table(em_x):
        return jnp.mean(jaxops.tabulate_fusion(table, em_x, em) ** 2)

    def by_network(em_x):
        return jnp.mean(jnp.einsum("njc,njm->ncm", em, jax.vmap(jax.vmap(network))(em_x)) ** 2)

    differences = {}
    for name, derive in {
        "value": lambda f: f,
        "gradient": jax.grad,
        "Hessian": jax.hessian,
    }.items():
        got, want = (np.asarray(jax.jit(derive(f))(em_x)) for f in (by_table, by_network))
        differences[name] = np.abs(got - want).max() / np.abs(want).max()
        print(f"Relative difference from the network's own {name}: {differences[name]:.0e}")
    return differences


if __name__ == "__main__":
    main()

"""Every composition of JAX's transformations equals plain autodiff of the definition."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import lstm, rnn
from tests.rnn.definition import assert_close, plain_lstm, random_problem

INPUTS, COTANGENT = random_problem(3, 4, 2, 3, 2)
OTHER, _ = random_problem(3, 4, 2, 3, 2, seed=1)
STACKED = jax.tree.map(lambda a, b: np.stack([a, b]), INPUTS, OTHER)
FLAGS = {"lengths": np.array([4, 2, 3]), "resets": np.eye(3, 4, 1, dtype=bool)}


def total(tree):
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(tree))


def scalar(f):
    return lambda inputs: total(f(*inputs))


def along_other(f):
    return lambda inputs: jax.jvp(f, (inputs,), (OTHER,))[1]


def in_scan(f):
    def run(params, x, state):
        return jax.lax.scan(lambda s, x: f(params, x, s)[::-1], state, jnp.stack([x, -x]))

    return run


def pulled_back(f, inputs, cotangent):
    return jax.vjp(f, *inputs)[1](cotangent)


COMPOSITIONS = {
    "jvp": lambda f: jax.jvp(f, INPUTS, OTHER),
    "jvp of jvp": lambda f: along_other(along_other(scalar(f)))(INPUTS),
    "grad of a gradient norm": lambda f: jax.grad(scalar(lambda *a: jax.grad(scalar(f))(a)))(
        INPUTS
    ),
    "grad of jvp": lambda f: jax.grad(along_other(scalar(f)))(INPUTS),
    "third order": lambda f: along_other(along_other(jax.grad(scalar(f))))(INPUTS),
    "hessian": lambda f: jax.hessian(lambda x: total(f(INPUTS[0], x, INPUTS[2])))(INPUTS[1]),
    "jacrev": lambda f: jax.jacrev(f)(*INPUTS),
    "grad of linearize": lambda f: jax.grad(scalar(jax.linearize(f, *INPUTS)[1]))(OTHER),
    "grad of vjp": lambda f: jax.grad(lambda ct: total(pulled_back(f, INPUTS, ct)))(COTANGENT),
    "vmap over data": lambda f: jax.vmap(f, (None, 1, None))(
        INPUTS[0], STACKED[1].swapaxes(0, 1), INPUTS[2]
    ),
    "vmap of grad": lambda f: jax.vmap(jax.grad(scalar(f)), ((None, 0, 0),))(
        (INPUTS[0], *STACKED[1:])
    ),
    "grad of vmap over weights": lambda f: jax.grad(scalar(jax.vmap(f, (0, None, None))))(
        (STACKED[0], *INPUTS[1:])
    ),
    "nested vmap": lambda f: jax.vmap(jax.vmap(f, (0, None, None)), (None, 0, 0))(*STACKED),
    "hessian product through scan": lambda f: along_other(jax.grad(scalar(in_scan(f))))(INPUTS),
    "grad of checkpoint": lambda f: jax.grad(scalar(jax.checkpoint(f)))(INPUTS),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition(x64, name):
    # The rules are the same for both implementations, so the default one stands for both.
    got, want = (
        jax.jit(partial(COMPOSITIONS[name], partial(f, **FLAGS)))() for f in (lstm, plain_lstm)
    )
    assert_close(got, want)


@pytest.mark.parametrize("recompute", [False, True])
def test_mapped_second_order(implementation, x64, recompute):
    def run(f):
        return jax.jit(jax.vmap(along_other(jax.grad(scalar(partial(f, reverse=True))))))(STACKED)

    ours = partial(lstm, implementation=implementation, recompute=recompute)
    assert_close(run(ours), run(plain_lstm))


def test_vmap_over_lengths(implementation, x64):
    def run(f):
        return jax.vmap(lambda n: f(*INPUTS, lengths=n))(np.array([[4, 0, 1], [2, 2, 3]]))

    assert_close(run(partial(lstm, implementation=implementation)), run(plain_lstm))


def test_without_jit(implementation, x64):
    with jax.disable_jit():
        got = jax.grad(scalar(partial(lstm, implementation=implementation)))(INPUTS)
    assert_close(got, jax.grad(scalar(plain_lstm))(INPUTS))


def kernel_calls(function, *args):
    lines = jax.jit(function).lower(*args).as_text().splitlines()
    assert not any("stablehlo.while" in line for line in lines)
    return [line for line in lines if "custom_call @jaxops_" in line]


def test_vmap_over_data_folds_into_the_batch(native):
    (call,) = kernel_calls(jax.vmap(lstm, (None, 0, 0)), INPUTS[0], *STACKED[1:])
    assert "tensor<6x4x2xf32>" in call


def test_grad_runs_the_backward_kernel_for_what_is_asked(native):
    _, backward = kernel_calls(jax.grad(lambda p: total(lstm(p, INPUTS[1]))), INPUTS[0])
    assert "jaxops_lstm_backward" in backward
    assert 'result_names = "dw db dprojection dz scratch"' in backward


def test_the_first_pass_under_checkpoint_saves_nothing(native):
    calls = kernel_calls(jax.value_and_grad(scalar(jax.checkpoint(lstm))), INPUTS)
    assert sorted("saved_gates" in call for call in calls) == [False, True, True]


@pytest.mark.parametrize(("recompute", "arrays"), [(False, 4), (True, 0.1)])
def test_what_is_kept_for_the_backward_pass(implementation, recompute, arrays):
    params, x = rnn.init(jax.random.key(0), 1, 32), jnp.ones((4, 2500, 1))
    run = partial(lstm, implementation=implementation, recompute=recompute)
    kept = jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(run, params, x)[1]))
    inputs = x.size + 2 * params.w.size
    assert sum(leaf.size for leaf in kept) - inputs <= arrays * 4 * 2500 * 32

"""Stacked and bidirectional layers, and the initialisers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import LSTMParams, rnn
from tests.rnn.definition import assert_close, plain_lstm

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def plain_stack(layers, x):
    finals = []
    for layer in layers:
        runs = [
            plain_lstm(params, x, rnn.zero_state(params, len(x)), reverse=bool(direction))
            for direction, params in enumerate(layer)
        ]
        x = jnp.concatenate([y for y, _ in runs], axis=-1)
        finals.append(tuple(state for _, state in runs))
    return x, finals


def test_each_ragged_row_equals_that_row_alone(implementation, x64):
    layers = rnn.init_stacked(KEY, 3, [4, 5], bidirectional=True, dtype=np.float64)
    x, lengths = normal(4, 8, 3), np.array([5, 8, 1, 3])
    run = partial(rnn.stacked_lstm, layers, lengths=lengths, implementation=implementation)
    (y, states), dx = run(x), jax.grad(lambda x: jnp.sin(run(x)[0]).sum())(x)
    for row, length in enumerate(lengths):
        alone = jax.jit(plain_stack)(layers, x[row : row + 1, :length])
        rows = slice(row, row + 1)
        assert_close((y[rows, :length], [part[rows] for part in jax.tree.leaves(states)]), alone)
        assert not y[row, length:].any() and not dx[row, length:].any()
        assert dx[row, :length].all()


def test_each_episode_equals_that_episode_alone(implementation, x64):
    layers = rnn.init_stacked(KEY, 3, [4, 5], bidirectional=True, dtype=np.float64)
    x, resets = normal(1, 9, 3), (np.arange(9) % 3 == 0)[None]
    y, _ = rnn.stacked_lstm(layers, x, resets=resets, implementation=implementation)
    assert_close(y, jax.jit(plain_stack)(layers, x.reshape(3, 3, 3))[0].reshape(1, 9, 10))


def test_directions_of_different_widths(x64):
    init = partial(rnn.init, KEY, dtype=np.float64)
    layers = [(init(3, 4), init(3, 7, projection_size=2)), (init(6, 5),), (init(5, 1), init(5, 2))]
    x = normal(2, 5, 3)
    want, finals = jax.jit(plain_stack)(layers, x)
    y, states = rnn.stacked_lstm(
        layers, x.swapaxes(0, 1), rnn.zero_state(layers, 2), time_major=True
    )
    assert_close((y.swapaxes(0, 1), states), (want, finals))
    last, _ = rnn.stacked_lstm(layers, x, return_sequences=False)
    assert_close(last, jnp.hstack([want[:, -1, :1], want[:, 0, 1:]]))


def test_dropout_acts_between_layers_and_keeps_the_mean():
    # With the gates i and o open and f shut, this layer gives tanh(tanh(x)) of each input.
    w = jnp.zeros((16, 32)).at[:8, 24:].set(jnp.eye(8))
    through = LSTMParams(w, jnp.repeat(jnp.array([1e3, -1e3, 1e3, 0]), 8))
    x = jnp.full((50, 40, 8), 1e-3)
    y, _ = rnn.stacked_lstm([(through,), (through,)], x, dropout=0.25, key=KEY)
    assert np.mean(y == 0) == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(y[y != 0], 1e-3 / 0.75, rtol=1e-3)
    assert rnn.stacked_lstm([(through,)], x, dropout=0.25, key=KEY)[0].all()


def test_init_is_glorot_uniform_and_differs_between_directions():
    ((forward, backward),) = rnn.init_stacked(KEY, 30, [50], bidirectional=True, projection_size=20)
    assert [leaf.shape for leaf in forward] == [(50, 200), (200,), (50, 20)]
    assert 0.99 < np.abs(forward.w).max() / np.sqrt(6 / 250) <= 1
    assert not forward.b.any() and (forward.w != backward.w).mean() > 0.99

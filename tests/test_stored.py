"""What a release stored keeps its meaning."""

import pickle
from pathlib import Path

import numpy as np

import jaxops

STORED = Path(__file__).parent / "data" / "stored"


def stored(name):
    return pickle.loads((STORED / "0.1.0.pickle").read_bytes())[name]


def test_lstm_params():
    i, _, o = 1 / (1 + np.exp(-np.array([0.25, 0.5, 0.75])))
    y, _ = jaxops.lstm_step(stored("params"), np.ones((1, 1), np.float32), None)
    np.testing.assert_allclose(y, [[2 * o * np.tanh(i * np.tanh(1))]], rtol=1e-5)


def test_table():
    x = np.linspace(-2, 3, 23, dtype=np.float32)
    for table in (stored("table"), jaxops.tabulate.Table.from_dict(np.load(STORED / "0.1.0.npz"))):
        values = jaxops.tabulate.lookup(table, x)
        np.testing.assert_allclose(values, np.stack([x**3, 1 - x], axis=1), atol=1e-5)


def test_ftrl_state():
    # It has seen a gradient of 3. With a 4, n is 25 and z is 7, so w = (4 - 7) / ((1 + 5) / 0.5).
    grads, w = np.array([4], np.float32), np.zeros(1, np.float32)
    update, state = jaxops.ftrl(0.5, l1=4.0).update(grads, stored("state"), w)
    np.testing.assert_allclose(update, [-0.25], rtol=1e-6)
    assert state.count == 2

"""Other libraries' results, and the rules written out in NumPy."""

import json
from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data" / "ftrl"


def names(pattern):
    found = sorted(path.stem for path in DATA.glob(f"{pattern}.npz"))
    assert found
    return found


def load(name):
    arrays = dict(np.load(DATA / f"{name}.npz"))
    return arrays, json.loads(str(arrays.pop("meta")))


def assert_trajectory(got, arrays, name):
    """`got` holds w, n and z after each step."""
    tolerance = 1e-13 if name.endswith("f64") else 1e-4 if "keras_dense_defaults" in name else 5e-6
    for key, values in zip("wnz", got, strict=True):
        assert values.dtype == arrays[key].dtype
        np.testing.assert_allclose(values, arrays[key], rtol=tolerance, atol=tolerance, err_msg=key)
    np.testing.assert_array_equal(np.asarray(got[0]) == 0, arrays["w"] == 0)


def anchored_step(w, n, z, g, *, rate, beta, l1, l2, power, shrinkage):
    n = n + g**2
    q = beta + n**-power + rate * l2
    y = np.where(w != 0, -w * q - rate * l1 * np.sign(w), rate * z) + rate * (g + shrinkage * w)
    if rate == 0:
        return w, n, z
    w = np.where(np.abs(y) <= rate * l1, 0, (rate * l1 * np.sign(y) - y) / q)
    return w, n, np.clip(y / rate, -l1, l1)

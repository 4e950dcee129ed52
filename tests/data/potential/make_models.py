"""Writes the files of this folder. Run it here, in an environment with deepmd-kit==3.2.0."""

import numpy as np
from deepmd.dpmodel.model.model import get_model
from deepmd.dpmodel.utils.serialization import save_dp_model

rng = np.random.default_rng(0)
types = np.arange(24) % 3
box = np.array([[7.5, 0, 0], [1.5, 7.2, 0], [-1.0, 1.2, 7.0]])
lattice = np.stack(np.meshgrid(*[np.arange(3)] * 3), -1).reshape(-1, 3)[:24] / 3
coord = (lattice + rng.uniform(-0.07, 0.07, (24, 3)) + rng.integers(-2, 3, (24, 3))) @ box
expected = {"coord": coord, "types": types, "box": box}

for name, one_side, activation in (("one_side", True, "gelu"), ("two_sides", False, "tanh")):
    descriptor = {"type": "se_e2_a", "sel": [2, 8, 3], "rcut": 3.3, "rcut_smth": 1.0, "seed": 1}
    descriptor |= {"neuron": [2, 4], "axis_neuron": 3, "type_one_side": one_side}
    descriptor |= {"activation_function": activation, "resnet_dt": one_side}
    fitting = {"neuron": [5, 5], "resnet_dt": True, "seed": 2}
    model = get_model({"type_map": list("ABC"), "descriptor": descriptor, "fitting_net": fitting})
    atomic = model.atomic_model
    # With one side, the statistics differ from slot to slot, so the neighbours' order matters.
    atomic.descriptor.davg[..., 0] = rng.uniform(0, 0.1, (3, 13 if one_side else 1))
    atomic.descriptor.dstd[:] = np.array([0.15, 0.3, 0.3])[:, None, None]
    atomic.fitting_net.bias_atom_e[:] = rng.normal(size=(3, 1))
    atomic.out_bias[:] = rng.normal(size=(1, 3, 1))
    for suffix in (".yaml",) if one_side else (".dp", "_compressed.dp"):
        if "compressed" in suffix:
            atomic.descriptor.enable_compression(1.5, 2, 0.25, 1.0)
        save_dp_model(name + suffix, {"model": model.serialize()})
        result = model.call(coord[None], types[None], box.reshape(1, 9))
        expected[name + suffix] = result["atom_energy"].ravel()
np.savez("expected.npz", **expected)

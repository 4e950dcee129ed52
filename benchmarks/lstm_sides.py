"""One LSTM problem, and the ways to run it: jaxops, torch, onnxruntime, flax and plain JAX.

Peers get time-major data, their fastest layout; jaxops gets its default, batch-major. Forward sides
give y. Training sides give y and the gradients of sum(y * dy) for the weights and x.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import torch

import jaxops
from benchmarks.harness import jitted
from benchmarks.timing import Side
from jaxops import interop

THREADS = 2
torch.set_num_threads(THREADS)
TORCH_DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
torch.backends.cudnn.allow_tf32 = False  # Full float32, like the other sides.


def when_ready(result):
    if TORCH_DEVICE == "cuda":
        torch.cuda.synchronize()
    return result


def swapped(array):
    return np.ascontiguousarray(np.swapaxes(array, 0, 1))


def with_gradients(function):
    def run(params, x, dy):
        y, pull_back = jax.vjp(function, params, x)
        return y, *pull_back(dy)

    return run


class Problem:
    def __init__(self, n, t, d, m, dtype=np.float32):
        rng = np.random.default_rng(0)
        self.shape = n, t, d, m
        w, b = (rng.uniform(-1, 1, s).astype(dtype) / m**0.5 for s in ((d + m, 4 * m), 4 * m))
        self.params = jaxops.LSTMParams(w, b)
        self.x, self.dy = (rng.standard_normal((n, t, width)).astype(dtype) for width in (d, m))
        self.forward_flops = 8 * n * t * (d + m) * m

    def jaxops(self, training, flags=None, **options):
        """`flags` are array options, such as lengths, which are passed as traced arguments."""

        def run(flags, *args):
            def forward(params, x):
                return jaxops.lstm(params, x, **flags, **options)[0]

            return with_gradients(forward)(*args) if training else forward(*args[:2])

        return jitted(run, flags or {}, self.params, self.x, self.dy)

    def plain(self):
        """A training side: the same maths as a scan in jax.numpy, under autodiff."""

        def forward(params, x):
            def step(state, x_t):
                i, f, o, g = jnp.split(jnp.hstack([x_t, state[0]]) @ params.w + params.b, 4, axis=1)
                c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
                h = jax.nn.sigmoid(o) * jnp.tanh(c)
                return (h, c), h

            return jax.lax.scan(step, tuple(jaxops.rnn.zero_state(params, x.shape[1])), x)[1]

        run = jitted(with_gradients(forward), self.params, swapped(self.x), swapped(self.dy))
        return Side(run, lambda out: (swapped(out[0]), out[1], swapped(out[2])))

    def flax_model(self):
        model = nn.RNN(nn.OptimizedLSTMCell(self.shape[3]), time_major=True)
        return model.apply, {"params": {"cell": interop.flax.export_lstm([(self.params,)])}}

    def flax(self):
        """A training side."""
        apply, variables = self.flax_model()
        run = jitted(with_gradients(apply), variables, swapped(self.x), swapped(self.dy))
        return Side(
            run, lambda out: (swapped(out[0]), interop.flax.import_lstm(out[1]), swapped(out[2]))
        )

    def torch(self, training, lengths=None):
        x, dy = (torch.from_numpy(swapped(a)).to(TORCH_DEVICE) for a in (self.x, self.dy))
        model = torch.nn.LSTM(*self.shape[2:], dtype=x.dtype, device=TORCH_DEVICE)
        weights = interop.torch.export_lstm([(self.params,)])
        model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        x, dy, inputs, unpack = self._pack_for_torch(x, dy, lengths)

        def infer():
            with torch.inference_mode():
                return when_ready(model(inputs)[0])

        def train():
            y = model(inputs)[0]
            y = y if lengths is None else y.data
            return y, when_ready(torch.autograd.grad(y, [x, *model.parameters()], dy))

        def convert(out):
            y, (dx, *gradients) = out
            named = {name: g.cpu() for name, g in zip(weights, gradients, strict=True)}
            named["bias_hh_l0"] = weights["bias_hh_l0"]  # Zeros; both biases get the gradient.
            return unpack(y), interop.torch.import_lstm(named), unpack(dx)

        if training:
            x.requires_grad_()
            return Side(train, convert)
        return Side(infer, lambda y: unpack(y if lengths is None else y.data))

    @staticmethod
    def _pack_for_torch(x, dy, lengths):
        """Packing and unpacking are left out of torch's time."""
        if lengths is None:
            return x, dy, x, lambda array: swapped(array.numpy(force=True))
        utils = torch.nn.utils.rnn
        pack = functools.partial(utils.pack_padded_sequence, lengths=lengths, enforce_sorted=False)
        packed = pack(x)

        def unpack(data):
            sequence = packed._replace(data=data.detach())
            return utils.pad_packed_sequence(sequence, True, total_length=len(x))[0].cpu().numpy()

        return packed.data, pack(dy).data, packed, unpack

    def onnxruntime(self):
        """A forward side."""
        n, t, d, m = self.shape

        def iofg(array):
            i, f, o, g = np.split(array, 4, axis=-1)
            return np.concatenate([i, o, f, g], axis=-1).T[None]

        w, b = iofg(self.params.w), iofg(self.params.b)
        weights = {"W": w[..., :d], "R": w[..., d:], "B": np.hstack([b, np.zeros_like(b)])}
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node("LSTM", ["X", *weights], ["Y"], hidden_size=m)],
            "lstm",
            [onnx.helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, (t, n, d))],
            [onnx.helper.make_tensor_value_info("Y", onnx.TensorProto.FLOAT, (t, 1, n, m))],
            [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
        )
        opsets = [onnx.helper.make_opsetid("", 14)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        # Its threads spin while it runs, but not into the next side's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        feed = {"X": swapped(self.x)}
        return Side(lambda: session.run(None, feed), lambda out: swapped(out[0][:, 0]))

    def streaming(self):
        """Both are a `lax.scan` over single steps: jaxops's `lstm_step`, and flax's cell."""
        n, _, _, m = self.shape
        state, cell = jaxops.rnn.zero_state(self.params, n), nn.OptimizedLSTMCell(m)

        def ours(params, x):
            return jax.lax.scan(lambda s, x_t: jaxops.lstm_step(params, x_t, s)[::-1], state, x)[1]

        def theirs(variables, x):
            return jax.lax.scan(functools.partial(cell.apply, variables), tuple(state), x)[1]

        variables = {"params": interop.flax.export_lstm([(self.params,)])}
        x = swapped(self.x)
        return {"jaxops": jitted(ours, self.params, x), "flax": jitted(theirs, variables, x)}

    def training_memory(self):
        """The bytes of temporaries in a training step of flax, and a function for ours.

        The loss is the mean square of y, so y and its gradient are two of the temporaries.
        """

        def temporaries(forward, params, x):
            step = jax.value_and_grad(lambda params, x: (forward(params, x) ** 2).mean())
            return jax.jit(step).lower(params, x).compile().memory_analysis().temp_size_in_bytes

        def ours(**options):
            return temporaries(lambda p, x: jaxops.lstm(p, x, **options)[0], self.params, self.x)

        return temporaries(*self.flax_model(), swapped(self.x)), ours

"""The models of tests/data/cost/cost.json, and a language model of any size."""

import functools
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def tokens(*shape):
    return shaped(*shape, dtype=jnp.int32)


def abstract_variables(model, *inputs):
    return jax.eval_shape(model.init, jax.random.key(0), *inputs)


def conv_bn(x, features, k, stride=1, groups=1):
    conv = nn.Conv(
        features, (k, k), stride, padding=k // 2, use_bias=False, feature_group_count=groups
    )
    return nn.BatchNorm(use_running_average=True)(conv(x))


def stem(x):
    x = nn.relu(conv_bn(x, 64, 7, 2))
    return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))


class Stem(nn.Module):
    @nn.compact
    def __call__(self, x):
        return stem(x)


class Bottleneck(nn.Module):
    width: int
    stride: int
    projects: bool

    @nn.compact
    def __call__(self, x):
        y = nn.relu(conv_bn(x, self.width, 1))
        y = nn.relu(conv_bn(y, self.width, 3, self.stride))
        y = conv_bn(y, 4 * self.width, 1)
        return nn.relu(y + (conv_bn(x, 4 * self.width, 1, self.stride) if self.projects else x))


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = stem(x)
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                x = Bottleneck(64 << stage, 2 if stage and not block else 1, not block)(x)
        return nn.Dense(1000)(x.mean((1, 2)))


class InvertedResidual(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu6(conv_bn(x, 144, 1))
        return conv_bn(nn.relu6(conv_bn(x, 144, 3, 2, groups=144)), 32, 1)


class GPTBlock(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x += nn.MultiHeadDotProductAttention(12)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(768)(nn.gelu(nn.Dense(3072)(nn.LayerNorm()(x))))


class GPT2(nn.Module):
    @nn.compact
    def __call__(self, ids):
        table = nn.Embed(50257, 768)
        x = table(ids) + self.param("positions", nn.initializers.zeros, (1024, 768))[: ids.shape[1]]
        mask = nn.make_causal_mask(ids)
        for _ in range(12):
            x = GPTBlock()(x, mask)
        return table.attend(nn.LayerNorm()(x))


class TransformerBase(nn.Module):
    @nn.compact
    def __call__(self, source, target):
        def attend(x, memory):
            return nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(8)(x, memory))

        def feed_forward(x):
            return nn.LayerNorm()(x + nn.Dense(512)(nn.relu(nn.Dense(2048)(x))))

        table = nn.Embed(37000, 512)
        memory, x = table(source), table(target)
        for _ in range(6):
            memory = feed_forward(attend(memory, memory))
        for _ in range(6):
            x = feed_forward(attend(attend(x, x), memory))
        return table.attend(x)


def scanned_lstm(layers, x, initial):
    def cell(w, b, state, x):
        i, f, o, g = jnp.split(jnp.concatenate([x, state[0]], -1) @ w + b, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    for (w, b), h in zip(layers, initial, strict=True):
        _, x = jax.lax.scan(functools.partial(cell, w, b), (h, jnp.zeros_like(h)), x)
    return x


def zeros(key, shape, dtype):
    """Quicker to trace than a random initialiser."""
    return jax.lax.full(shape, 0, dtype)


class LlamaBlock(nnx.Module):
    def __init__(self, width, hidden, rngs):
        linear = functools.partial(nnx.Linear, use_bias=False, kernel_init=zeros, rngs=rngs)
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.q, self.o = linear(width, width), linear(width, width)
        self.k, self.v = linear(width, width // 8), linear(width, width // 8)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def __call__(self, x):
        h = self.attention_norm(x)
        q, k, v = (f(h).reshape(*x.shape[:2], -1, 128) for f in (self.q, self.k, self.v))
        x += self.o(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        h = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    """With the defaults, the shapes of Llama 3 70B."""

    def __init__(self, depth=80, width=8192, hidden=28672, vocabulary=128256):
        key = jax.random.key(0)
        rngs = types.SimpleNamespace(params=lambda: key)  # `nnx.Rngs` is slow to trace.
        self.embed = nnx.Embed(vocabulary, width, rngs=rngs)
        self.blocks = nnx.List([LlamaBlock(width, hidden, rngs) for _ in range(depth)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

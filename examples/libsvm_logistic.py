"""Logistic regression with pair crosses on LIBSVM files, in one pass of sparse FTRL."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import roc_auc_score

import jaxops

MAX_WEIGHTS = 2**24  # With more pairs than this, they share weights.
MAX_PAIRS_PER_BATCH = 2**25


def read(path):
    """Feature numbers and values, each (examples, most features) and padded with 0, and labels."""
    try:
        matrix, labels = load_svmlight_file(path, dtype=np.float32, zero_based=True)
    except (ValueError, OverflowError, EOFError) as error:
        raise ValueError(
            f"{path} is not LIBSVM text ({error}). Each line must look like `+1 3:1 17:0.5`, "
            "with rising feature numbers, in ASCII or in UTF-8 without a byte order mark"
        ) from None
    found = set(np.unique(labels).tolist())
    if not found or not (found <= {-1, 1} or found <= {0, 1}):
        raise ValueError(
            f"{path} must have labels -1 and +1, or 0 and 1; it has {sorted(found)[:5]}"
        )
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"{path} has a feature value that is not finite")
    counts = np.diff(matrix.indptr)
    used = np.arange(counts.max()) < counts[:, None]
    ids, values = np.zeros(used.shape, np.int32), np.zeros(used.shape, np.float32)
    ids[used], values[used] = matrix.indices, matrix.data
    return ids, values, (labels == 1).astype(np.float32)


def logits(weights, ids, values, features):
    """The last weight is the bias; each pair a <= b of an example's features has another."""
    a, b = np.triu_indices(ids.shape[1])
    ids = ids.astype(jnp.uint32)
    pairs = (ids[:, a] * np.uint32(features) + ids[:, b]) % (len(weights) - 1)
    return (weights[pairs] * values[:, a] * values[:, b]).sum(-1) + weights[-1]


def batches(data, size):
    return ([x[start : start + size] for x in data] for start in range(0, len(data[0]), size))


def fit(data, features, tx, batch_size):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    @jaxops.sparsify
    def step(weights, state, ids, values, labels):
        def loss(weights):
            scores = logits(weights, ids, values, features)
            return optax.sigmoid_binary_cross_entropy(scores, labels).sum()

        updates, state = tx.update(jax.grad(loss)(weights), state, weights)
        return optax.apply_updates(weights, updates), state

    weights = jnp.zeros(min(features**2, MAX_WEIGHTS) + 1)
    state = tx.init(weights)
    for batch in batches(data, batch_size):
        weights, state = step(weights, state, *batch)
    return weights


def run(train_path, test_path, batch_size=256, rate=0.05, l1=5.0, l2=1.0):
    """Returns the test set's log loss and AUC, and the number of non-zero weights."""
    train, test = read(train_path), read(test_path)
    widest = max(train[0].shape[1], test[0].shape[1], 1)
    largest = max(MAX_PAIRS_PER_BATCH // widest**2, 1)
    if not 1 <= batch_size <= largest:
        raise ValueError(f"with {widest} features in an example, --batch must be 1 to {largest}")
    # Odd, so that pairs which share weights are spread evenly.
    features = int(max(train[0].max(initial=0), test[0].max(initial=0)) + 1) | 1
    weights = fit(train, features, jaxops.sparse_ftrl(rate, l1=l1, l2=l2), batch_size)

    predict = jax.jit(functools.partial(logits, features=features))
    scores = np.concatenate([predict(weights, *batch[:2]) for batch in batches(test, largest)])
    labels = test[2]
    loss = np.logaddexp(0, np.where(labels, -scores, scores), dtype=np.float64).mean()
    auc = roc_auc_score(labels, scores) if 0 < labels.mean() < 1 else np.nan
    return loss, auc, np.count_nonzero(weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a LIBSVM file; .gz and .bz2 are read too")
    parser.add_argument("test", help="another, to measure on")
    parser.add_argument("--batch", type=int, default=256, help="the loss is summed over a batch")
    parser.add_argument("--rate", type=float, default=0.05)
    parser.add_argument("--l1", type=float, default=5.0)
    parser.add_argument("--l2", type=float, default=1.0)
    given = parser.parse_args()
    try:
        loss, auc, count = run(given.train, given.test, given.batch, given.rate, given.l1, given.l2)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"log loss {loss:.6f}, AUC {auc:.6f}, {count} non-zero weights")


if __name__ == "__main__":
    main()

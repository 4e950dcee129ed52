"""A tour of jaxops: an LSTM, sparse FTRL, a tabulated network and the cost table."""

import argparse

import char_lstm
import corpus
import hashed_ngrams
import jax
import numpy as np
import tabulate_network

import jaxops


def heading(title):
    print(f"\n== {title}", flush=True)


def main(text, steps):
    isa = jaxops.native_isa() if jax.default_backend() == "cpu" else None
    print(f"Kernels in use: {f'native ({isa})' if isa else 'xla'}")

    heading(f"A character LSTM on {len(text):,} characters")
    params, _ = char_lstm.main(text, steps)

    heading("Sparse FTRL on hashed n-grams of the same text")
    hashed_ngrams.main(text)

    heading("A network replaced by a table")
    tabulate_network.main()

    heading("The cost of the LSTM's training step")
    tx, step = char_lstm.make_step(steps)
    batch = np.zeros((char_lstm.BATCH, char_lstm.LENGTH + 1), np.int32)
    print(jaxops.summary(step, params, tx.init(params), batch, jax.random.key(0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    char_lstm.add_steps_flag(parser, default=500)
    arguments = corpus.parse(parser)
    main(arguments.text, arguments.steps)

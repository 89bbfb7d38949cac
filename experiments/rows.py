"""From runs, flows and trained models to the compact rows that the studies store."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import highways as hw
from experiments.study import Row


def spaced(last: int, count: int = 24) -> np.ndarray:
    """0 … `last` by equal ratios, with the powers of ten among them."""
    decades = 10 ** np.arange(len(str(last)))
    return np.unique(np.r_[0, np.geomspace(1, max(last, 1), count).round(), decades].astype(int).clip(0, last))


def curve(median: Any, resolved: Any) -> Row:
    """One seed's flow, from its median over the sequences. The horizon is found before the lags are thinned."""
    lags, below = spaced(len(median) - 1), np.flatnonzero(median < -3)
    return {
        "lags": lags,
        "log10": np.asarray(median)[lags],
        "horizon": below[0] if below.size else None,
        "resolved": bool(np.all(resolved)),
    }


def flows(run: hw.Run) -> Iterator[Row]:
    """A row for each flow and seed."""
    for record in run.select("flow"):
        for seed, median, resolved in zip(run.seeds, record["seed_median"], record["seed_resolved"], strict=True):
            yield {"table": "flow", **record.labels, "seed": seed, **curve(median, resolved)}


def trials(run: hw.Run) -> Iterator[Row]:
    """A row for each seed of the one member that was trained, with its learning curves."""
    (record,) = run.select("learning")
    for index, row in enumerate(run.summary):
        points = np.unique(np.linspace(0, record["points"][index] - 1, 25).round().astype(int))
        yield {
            "table": "trial",
            **row,
            "train_loss": record["train_loss"][index, points[-1]],
            "trained_on": record["sequences"][points],
            "losses": record["loss"][index, points],
            "wrongs": record["wrong"][index, points],
        }


def fresh(task: hw.Task, count: int) -> hw.Example:
    """Sequences that no seed has trained on."""
    return jax.jit(lambda: task.draw(jax.random.key(1997), count)[0])()


@partial(jax.jit, static_argnames="tolerance")
def count_wrong(model: hw.Model, task: hw.Task, examples: hw.Example, tolerance: float | None) -> jax.Array:
    score = partial(task.score, logistic=model.logistic, tolerance=tolerance)
    return (jax.vmap(score)(model(examples.xs, examples.length), examples).wrong > 0).sum()


def inside(model: hw.Model, examples: hw.Example) -> Row:
    """How far an LSTM's cells drift, and how many serve as constants.

    `drift` is the median |c| at a sequence's end. A cell is a constant if over all steps the mean of its output is
    above 0.1 in size, and above twice its standard deviation.
    """
    states = jax.device_get(hw.trace(model.core, model.encode(examples.xs), lengths=examples.length).states)
    steps = examples.xs.shape[1]
    lengths = np.full(len(examples.xs), steps) if examples.length is None else np.asarray(examples.length)
    outputs = states["h"][:, 1:][np.arange(steps) < lengths[:, None]]
    return {
        "drift": np.median(np.abs(states["c"][np.arange(len(lengths)), lengths])),
        "constants": np.sum(np.abs(outputs.mean(axis=0)) > np.maximum(0.1, 2 * outputs.std(axis=0))),
    }

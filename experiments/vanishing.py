"""Why do gradients vanish, and which of the usual remedies stop it?

One unit; the paths of a small net against its Jacobian; sweeps of weight range, gain, forget bias and learning rate;
the bound n·τ^q; and the total against the highway path. Flows are measured in float64.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx

import highways as hw
from experiments import rows, study
from experiments.study import Part, Row

LOGISTIC = {"activation": "logistic", "recurrent_kernel_init": (-1, 1)}  # so that the gain is the weights' range


def compare(members: list[str], **settings: Any) -> Iterator[Row]:
    return rows.flows(hw.compare(members, axes="time", dtype="float64", **settings))


def paths(units: int, lags: int, seeds: int) -> Iterator[Row]:
    """The error from unit 0 at the last step to unit 1 at each lag, by multiplying out every path and by the probe."""
    for seed in range(seeds):
        with jax.enable_x64(True):
            options: Row = LOGISTIC | {"gain": 3.0, "param_dtype": np.float64}
            cell = hw.RNNCell(1, units, rngs=nnx.Rngs(seed), **options)
            xs = np.random.default_rng(seed).standard_normal((lags, 1))
            h = np.asarray(hw.trace(cell, xs).states["h"])
            weights, slopes = np.asarray(nnx.state(cell)["affine"]["state_kernel"][...]), h * (1 - h)
            for lag in range(1, lags + 1):
                products = [
                    math.prod(
                        slopes[-1 - m, to] * weights[source, to]
                        for m, (to, source) in enumerate(itertools.pairwise(path))
                    )
                    for path in itertools.product([0], *[range(units)] * (lag - 1), [1])
                ]
                found = hw.lagged_jacobian(cell, xs, lag)
                probed, total = float(found.matrix[0, 1]) * 2.0 ** int(found.exponent), math.fsum(products)
                yield {
                    "table": "paths",
                    "seed": seed,
                    "lag": lag,
                    "paths": len(products),
                    "sum": total,
                    "jacobian": probed,
                    "gap": abs(total / probed - 1),
                }


def train(member: str, **settings: Any) -> Iterator[Row]:
    return rows.trials(hw.train("distractor", [member], flow_points=0, **settings))


def parts(quick: bool) -> list[Part]:
    def sweep(kind: str, members: list[str], option: str | None = None, values: Any = (), **settings: Any) -> Part:
        settings = {
            "members": members,
            "sweep": {option: values} if option else {},
            "seeds": 10,
            "length": 200,
            "of": "h",
        } | settings
        name = f"{kind}-{settings['hidden']}" if kind == "range" else kind
        return Part(name, compare, settings, {"kind": kind})

    def scalar(activation: str) -> Part:
        options = {"activation": activation, "recurrent_kernel_init": "identity"}
        return sweep(f"scalar-{activation}", ["rnn"], "gain", (0.8, 1.0, 1.2), hidden=1, length=50, options=options)

    ranges = (0.25, 0.5, 1, 2, 3.9, 8, 16, 32)
    learning = {"lag": 100, "seeds": 5, "budget": 16_000}
    every = [
        scalar("identity"),
        scalar("tanh"),
        Part("paths", paths, {"units": 3, "lags": 8, "seeds": 5}),
        *(sweep("range", ["rnn"], "gain", ranges, hidden=n, sequences=4, options=LOGISTIC) for n in (1, 8, 32, 128)),
        sweep("bound", ["rnn"], "gain", (0.125, 0.25, 0.45), hidden=8, length=50, norm="spectral", options=LOGISTIC),
        sweep("gain", ["rnn", "lstm", "gru"], "gain", (0.5, 1, 2, 4, 8, 16), of="all"),
        sweep("bias", ["lstm"], "keep_bias", (0, 1, 2, 3, 5, 7), of="c", length=1000),
        sweep("carousel", ["lstm-1997", "lstm-no-forget", "lstm"], of="c", length=1000),
        sweep("hidden", ["lstm"], of="h", length=1000),
        *(
            Part(
                f"learn-range{spread}-rate{rate}",
                train,
                {"member": "rnn", "rate": rate, "options": LOGISTIC | {"gain": spread}} | learning,
                {"range": spread},
            )
            for spread in (0.25, 2, 8)
            for rate in (0.002, 0.02, 0.2)
        ),
        Part("learn-control", train, {"member": "lstm-no-forget", "rate": 0.02} | learning),
    ]
    if not quick:
        return every
    small = {"scalar-identity": {}, "paths": {"lags": 1}, "learn-range2-rate0.02": {"budget": 32}}
    return [replace(p, settings=p.settings | small[p.name] | {"seeds": 1}) for p in every if p.name in small]


if __name__ == "__main__":
    study.main(__file__, parts)

"""Does the gradient flow at initialisation predict the longest lag that a member learns?

Every member and variant climbs the lags of the distractor task by the default recipe, and stops at the first that
most of its seeds fail. The `long-memory` biases are those of each lag. The horizon is that of the whole state, on the
task's own sequences at the longest lag.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

import highways as hw
from experiments import rows, study
from experiments.study import Part, Row


def horizons(members: list[str], lag: int, seeds: int) -> Iterator[Row]:
    task = hw.make_task("distractor", lag=lag)
    xs = jax.nn.one_hot(rows.fresh(task, 4).xs[:, :lag], task.in_features)
    run = hw.compare(members, xs, hidden=task.hidden, seeds=seeds, of="all", dtype="float64")
    return (row for row in rows.flows(run) if row["path"] == "total")


def climb(member: str, variant: str, lags: tuple[int, ...], **settings: Any) -> Iterator[Row]:
    def as_it_comes(in_features: int, hidden_features: int, *, rngs: nnx.Rngs) -> hw.Cell:
        return hw.make_cell(member, in_features, hidden_features, rngs=rngs)

    for lag in lags:
        members = {member: as_it_comes if variant == "default" else member}
        trials = list(rows.trials(hw.train("distractor", members, lag=lag, flow_points=0, **settings)))
        yield from (row | {"lag": lag} for row in trials)
        if sum(row["solved"] for row in trials) < math.ceil(len(trials) / 2):
            return


def parts(quick: bool) -> list[Part]:
    members = ["rnn"] if quick else list(hw.MEMBERS)
    lags, seeds, budget = ((10,), 1, 32) if quick else ((10, 30, 100, 1000, 10_000), 3, 8000)
    settings = {"lags": lags, "seeds": seeds, "budget": budget}
    return [
        Part("horizons", horizons, {"members": members, "lag": lags[-1], "seeds": seeds}),
        *(
            Part(f"{member}-{variant}", climb, {"member": member, "variant": variant} | settings)
            for variant in ("default", "long-memory")
            for member in members
            if variant == "default" or member not in ("rnn", "resnet")
        ),
    ]


if __name__ == "__main__":
    study.main(__file__, parts)

"""Does a cell need a forget gate on a stream that never ends?

Members of one width learn the continual Reber grammar by the default recipe. Each then reads one fresh stream with
its weights fixed, and the size of its state and its errors are recorded along it.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import highways as hw
from experiments import rows, study
from experiments.study import Part, Row

MEMBERS = ("lstm-1997", "lstm-no-forget", "lstm", "lstm-peephole", "gru")


def train(member: str, stream: int, **settings: Any) -> Iterator[Row]:
    run = hw.train("continual-reber", [member], flow_points=0, **settings)
    example = rows.fresh(hw.make_task("continual-reber", lag=stream), 1)
    xs, legal = example.xs[0], example.targets[0]
    ends = rows.spaced(stream)[1:]
    for row in rows.trials(run):
        model = hw.load_model(run, seed=row["seed"])
        states = jax.device_get(hw.trace(model.core, model.encode(xs)).states)
        size = np.abs(states.get("c", states["h"])[1:]).max(axis=1)
        logits = np.asarray(model(xs))
        wrong = np.where(legal, logits, np.inf).min(axis=1) <= np.where(legal, -np.inf, logits).max(axis=1)
        yield row | {
            "symbols": ends,
            "largest_state": np.maximum.accumulate(size)[ends - 1],
            "errors": np.cumsum(wrong)[ends - 1],
        }


def parts(quick: bool) -> list[Part]:
    if quick:
        return [Part("gru", train, {"member": "gru", "stream": 100, "seeds": 1, "budget": 32, "test_size": 16})]
    settings = {"stream": 100_000, "seeds": 5, "budget": 32_000, "check_every": 1600}
    return [Part(member, train, {"member": member} | settings) for member in MEMBERS]


if __name__ == "__main__":
    study.main(__file__, parts)

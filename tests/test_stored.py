"""What a release stored opens in every later one. The folders in stored/ are never written again."""

import shutil
from pathlib import Path

import jax
import numpy as np
import reference
from conftest import assert_close, assert_decades, normal

import highways as hw

STORED = Path(__file__).parent / "stored" / "format-1"
TRAINING = {"lag": 4, "hidden": 2, "seeds": 1, "budget": 64, "check_every": 32, "test_size": 16, "flow_points": 0}


def test_a_flow_run():
    (record,) = hw.load_run(STORED / "flow").select("flow", of="h", path="total")
    assert record["verdict"] == "vanishes"
    assert_decades(record["log10_norm"], np.arange(13) * np.log10(0.5))  # a linear rnn with gain 0.5


def test_trained_weights(member):
    model, xs = hw.load_model(STORED / "train", member), normal(4, 2)
    first = jax.tree.leaves(model.first_carry(()))
    last = reference.run(member, [model.core] * len(xs), first, xs)[-1]
    h = last[min(1, len(last) - 1)]
    assert_close(model(xs), h @ model.readout.kernel[...] + model.readout.bias[...])


def test_an_interrupted_run(tmp_path):
    folder, reported = shutil.copytree(STORED / "interrupted", tmp_path / "run"), []
    run = hw.train(
        "adding-2016", "gru", out=folder, resume=True, progress=lambda done, *_: reported.append(done), **TRAINING
    )
    assert min(reported) >= 32
    (resumed,), (unbroken,) = (own.select("model", member="gru") for own in (run, hw.load_run(STORED / "train")))
    assert_close(resumed.arrays, unbroken.arrays, 1e-4)

"""Files of weights, with no need of PyTorch."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from conftest import assert_close, normal

import highways as hw

SHAPES = {"weight_ih_l0": (12, 3), "weight_hh_l0": (12, 4), "bias_ih_l0": (12,), "bias_hh_l0": (12,)}


def gru(prefix="", seed=0):
    return {prefix + key: normal(*shape, seed=seed + i) for i, (key, shape) in enumerate(SHAPES.items())}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias_hh_l0": None}, "bias_hh_l0 is missing"),
        ({"weight_ih_l0": None}, "weight_ih_l0 is missing"),
        ({"bias_ih_l0": normal(1)}, r"bias_ih_l0 must have shape \(12,\), but has \(1,\)"),
        ({"weight_hh_l0": normal(4, 12)}, r"weight_hh_l0 has shape \(4, 12\)"),
        ({"weight_hh_l0": np.zeros((12, 4), np.int8)}, "floating-point"),
        ({"weight_hh_l0": np.full((12, 4), np.nan)}, "finite"),
        ({"weight_hh_l0_mask": normal(12, 4)}, "weight_hh_l0_mask"),
        ({"weight_hh_l2": normal(12, 4)}, "weight_ih_l1 is missing"),
        ({"weight_hh_l0_reverse": normal(12, 4)}, "weight_ih_l0_reverse is missing"),
        (dict.fromkeys(SHAPES) | {"fc.weight": normal(2, 2)}, "no recurrent layer.*fc.weight"),
    ],
)
def test_no_weight_is_dropped_broadcast_or_guessed(change, message):
    with pytest.raises(ValueError, match=message):
        hw.from_torch({key: value for key, value in (gru() | change).items() if value is not None})


def test_other_weights_inside_the_layer_are_named():
    with pytest.warns(UserWarning, match=r"rnn\.layer_norm\.weight"):
        hw.from_torch(gru("rnn.") | {"rnn.layer_norm.weight": normal(4), "head.weight": normal(4)})


def test_several_layers_need_a_prefix():
    weights = {"model": gru("encoder.rnn.") | gru("decoder.rnn.", seed=9)}
    with pytest.raises(ValueError, match=r"'model\.encoder\.rnn', 'model\.decoder\.rnn'"):
        hw.from_torch(weights)
    assert_close(
        hw.from_torch(weights, prefix="decoder").cells[0].affine.state_kernel[...], gru(seed=9)["weight_hh_l0"].T
    )


def test_formats_and_precisions_give_one_result(command, no_figures):
    weights = {key: value.astype(jnp.bfloat16) for key, value in gru("rnn.").items()}
    safetensors.numpy.save_file(weights, "half.safetensors")
    np.savez("double.npz", **{key: value.astype(np.float64) for key, value in weights.items()})
    for name in ("half.safetensors", "double.npz"):
        assert "GRU 'rnn'" in command(f"flow --weights {name} --length 6 --out {name}-run")
    half, double = (hw.load_run(f"{name}-run").records[0]["log10_norm"] for name in ("half.safetensors", "double.npz"))
    assert_close(half, double, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weights missing.npz", "no file missing.npz"),
        ("--weights zip.safetensors", "as a safetensors file"),
        ("--weights model.onnx", ".safetensors, .npz"),
        ("--weights model.npz --prefix lstm", "prefix 'lstm'"),
        ("--weights model.npz --inputs ids.npy", "reads 3 features"),
        (
            "--weights model.npz --inputs ids.npy --embedding table",
            "0 … 4, the rows of table, but the one at (0, 1) is 5",
        ),
        ("--weights model.npz --inputs ids.npy --embedding tabel", "Did you mean 'table'"),
        ("--weights model.npz --embedding table", "needs --weights and --inputs"),
    ],
)
def test_bad_files(command, flags, message):
    np.savez("model.npz", table=normal(5, 3), **gru("rnn."))
    np.save("ids.npy", np.array([[4, 5]]))
    Path("zip.safetensors").write_bytes(Path("model.npz").read_bytes())
    assert message in command(f"flow {flags}", fails=True)

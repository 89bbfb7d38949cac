"""A step is traced at every call, compiled once, never stale, and multiplied at full precision."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_close, assert_decades, normal, random_cell
from flax import nnx

import highways as hw
from highways.probes._engine import flows
from highways.probes._engine.linear import Pullback
from highways.probes._engine.stored import StoredSweep

XS = normal(3, 1)


@contextlib.contextmanager
def compilations():
    def listen(event, seconds, **about):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled.append(about)

    compiled = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def no_compiling():
    with compilations() as compiled:
        yield
    assert not compiled


def test_the_watch_on_compiling_can_fail():
    with pytest.raises(AssertionError), no_compiling():
        jax.jit(lambda x: x + 1)(1)


def test_an_activation_in_a_partial_is_never_stale():
    activation = jax.tree_util.Partial(lambda a: gain * a)
    cell = hw.RNNCell(1, 1, activation=activation, recurrent_kernel_init="identity", rngs=nnx.Rngs(0))
    for gain in (0.5, 2.0):
        assert_decades(hw.gradient_flow(cell, XS).log10_norm[-1], np.log10(gain**3))
        assert_close(hw.unroll(cell, 0 * XS, carry=jnp.ones(1))[0], np.full(1, gain**3))


def test_a_custom_derivative_is_never_stale():
    def make(slope):
        function = jax.custom_jvp(lambda a: a)
        function.defjvps(lambda tangent, value, a: slope * tangent)
        return lambda h, x: (function(h), None)

    for slope in (0.5, 2.0):
        assert_decades(hw.gradient_flow(make(slope), XS, carry=np.ones(1)).log10_norm[-1], np.log10(slope**3))


class Empty(hw.LSTMCell):
    pass


def test_a_users_step_compiles_once_and_sees_changed_arrays():
    held = {"numpy": np.full(2, 0.5, np.float32), "jax": jnp.ones(2), "scalar": jnp.array(1.0)}

    def measure():
        step = lambda h, x: (jax.nn.relu(held["numpy"] * held["jax"] * held["scalar"] * h), None)  # noqa: E731
        return hw.gradient_flow(step, XS, carry=np.ones(2)).log10_norm, hw.unroll(step, XS, carry=held["jax"])[0]

    assert_decades(measure()[0][-1], np.log10(0.5**3))
    held["numpy"][:] = 2
    held["jax"], held["scalar"] = 3 * held["jax"], 5 * held["scalar"]
    with no_compiling():
        flow, last = measure()
    assert_decades(flow[-1], np.log10(30.0**3))
    assert_close(last, np.full(2, 3 * 30.0**3))


def test_a_subclass_compiles_once():
    first, second = (Empty(1, 2, rngs=nnx.Rngs(seed)) for seed in range(2))
    hw.gradient_flow(first, XS), hw.unroll(first, XS)
    with no_compiling():
        flow, _ = hw.gradient_flow(second, XS), hw.unroll(second, XS)
    assert_decades(flow.log10_norm, hw.gradient_flow(hw.LSTMCell(1, 2, rngs=nnx.Rngs(1)), XS).log10_norm, 1e-6)


def test_a_second_comparison_compiles_nothing():
    settings = {"length": 4, "depth": 2, "hidden": 2, "seeds": 2}
    hw.compare(["gru"], **settings)
    with no_compiling():
        hw.compare(["gru"], seed=7, **settings)


def test_layers_of_one_structure_compile_once():
    layers = [nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(4)]
    layers += [lambda x, w=w: jnp.tanh(x @ w) for w in normal(2, 2, 2)]
    hw.depth_flow([layers[0], layers[4], layers[4]], np.ones(2))
    with no_compiling():
        hw.depth_flow([layers[1], layers[5], layers[2]], np.ones(2))


def loss(hs):
    return jnp.sum(hs[-1] ** 2)


PROBES = {
    "exact": lambda cell, xs: hw.gradient_flow(cell, xs, norm="spectral").log10_norm,
    "sketch": lambda cell, xs: hw.gradient_flow(cell, xs, method="sketch", path="detour").log10_norm,
    "jacfwd": lambda cell, xs: hw.gradient_flow(cell, xs, method="jacfwd").log10_norm,
    "highway": lambda cell, xs: hw.gradient_flow(cell, xs, path="highway").log10_norm,
    "list": lambda cell, xs: hw.depth_flow([lambda h: cell(h, h)[0]] * 2, xs[0]).log10_norm,
    "loss": lambda cell, xs: hw.loss_flow(cell, xs, lambda hs: hs[-1] @ hs[0]).log10_norm,
    "shares": lambda cell, xs: hw.weight_shares(cell, xs, loss).flow.log10_norm,
    "matrix": lambda cell, xs: hw.lagged_jacobian(cell, xs, 2).matrix,
    "directions": lambda cell, xs: hw.singular_values(cell, xs).log10_values,
    "lyapunov": lambda cell, xs: hw.lyapunov_spectrum(cell, xs).exponents,
    "time scales": lambda cell, xs: hw.time_scales(cell, xs).steps,
    "inputs": lambda cell, xs: hw.input_dependence(cell, xs).log10_norm,
    "counts": lambda cell, xs: hw.detour_counts(cell, xs, up_to=1).log10_norm,
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "exact" else pytest.mark.slow) for n in PROBES])
def test_every_product_of_a_probe_and_of_its_gradient_has_the_highest_precision(name):
    cell = nnx.GRUCell(3, 3, rngs=nnx.Rngs(0)) if name in ("sketch", "list") else random_cell("gru", 3, 3)
    structure, weights, rest = nnx.split(cell, nnx.Param, ...)
    leaves, tree = jax.tree.flatten(weights)

    def value(leaves):
        return PROBES[name](nnx.merge(structure, jax.tree.unflatten(tree, leaves), rest), normal(4, 3)).sum()

    for function in (value, jax.grad(value)):
        text = jax.export.export(jax.jit(function), platforms=("tpu",))(leaves).mlir_module()
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products
        assert not [line for line in products if "HIGHEST" not in line]


FOLDING = [(name, True) for name in ("lstm", "gru", "highway", "lstm-peephole", "lstm-1997", "rnn", "flax")]
FOLDING += [(name, False) for name in ("lstm", "gru", "lstm-peephole", "flax")]


@pytest.mark.parametrize(("name", "stored"), FOLDING)
def test_folding_the_gates_gives_what_the_general_sweep_gives(name, stored, monkeypatch):
    cell = (
        nnx.OptimizedLSTMCell(3, 64, rngs=nnx.Rngs(0))
        if name == "flax"
        else hw.make_cell(name, 3, 64, rngs=nnx.Rngs(0))
    )
    folded, (owner, method) = [], (StoredSweep, "__init__") if stored else (Pullback, "folded")
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given, **named: folded.append(name) or original(*given, **named))
    if not stored:
        monkeypatch.setattr(flows, "_MOST_STORED", 0)
    options = {"xs": normal(21, 3), "mask": np.arange(21) != 5, "resets": np.arange(21) == 2}
    general = hw.gradient_flow(cell, method="exact", **options)
    assert not folded
    flow = hw.gradient_flow(cell, **options)
    assert folded
    assert_decades(flow.log10_norm, general.log10_norm, 1e-5)
    np.testing.assert_array_equal(flow.resolved, general.resolved)


def test_a_stored_sweep_serves_sequences_of_several_lengths_and_layers_with_their_own_weights():
    for probe, model, xs, options in (
        (hw.gradient_flow, random_cell("lstm"), normal(3, 9, 3), {"lengths": np.array([9, 1, 4])}),
        (hw.depth_flow, hw.make_stack("highway", 4, 6, rngs=nnx.Rngs(0)), normal(3, 4), {}),
    ):
        stored, general = (probe(model, xs, method=method, **options) for method in ("auto", "exact"))
        assert_decades(stored.log10_norm, general.log10_norm, 1e-5)


def test_members_of_one_size_share_the_program_of_their_sweep():
    hw.gradient_flow(random_cell("gru", 3, 7), normal(5, 3))
    with compilations() as compiled:
        hw.gradient_flow(cell := hw.RNNCell(3, 7, rngs=nnx.Rngs(0)), normal(5, 3))
    assert "_each_sequence" not in str(compiled)
    with compilations() as compiled:
        hw.gradient_flow(cell, normal(6, 3))
    assert "_each_sequence" in str(compiled)


def test_one_sweep_for_several_blocks_gives_each_its_own_flow():
    cell, xs = random_cell("lstm"), normal(12, 3)
    for record in hw.compare(cell, xs).select(path="total"):
        part = None if record["of"] == "all" else record["of"]
        assert_decades(record["median"], hw.gradient_flow(cell, xs, of=part, wrt=part).log10_norm, 1e-5)

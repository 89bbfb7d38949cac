"""Activations whose slopes stay accurate in saturation.

JAX derives the slopes of tanh and σ from their values, as 1 − y² and y(1 − y). In float32 those are exactly 0
from 9.02 and from 17, where the true slopes are still 6e-8 and 4e-8. Here a slope comes from an exponential, so it
keeps its relative accuracy until that underflows: near 44 for tanh and 87 for σ.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

Activation = Callable[[Array], Array]


def _exp_of_minus(a: Array) -> Array:
    """exp(−a), held just below overflow, where 1 / (1 + exp(−a)) has underflowed anyway."""
    return jnp.exp(jnp.minimum(-a, math.log(jnp.finfo(jnp.result_type(a, float)).max) - 0.5))


@jax.custom_jvp
def sigmoid(a: Array) -> Array:
    """σ(a) = 1 / (1 + exp(−a)), with an accurate slope. Write 1 − σ(a) as `sigmoid(-a)`."""
    return 1 / (1 + _exp_of_minus(a))


@sigmoid.defjvp
def _sigmoid_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = sigmoid(primals[0])
    return value, _exp_of_minus(primals[0]) * value * value * tangents[0]


@jax.custom_jvp
def tanh(a: Array) -> Array:
    """tanh(a), with an accurate slope."""
    return jnp.tanh(a)


@tanh.defjvp
def _tanh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (a,), value = primals, tanh(primals[0])
    size, height = jnp.where(a < 0, -a, a), jnp.where(a < 0, 1 - value, 1 + value)
    return value, jnp.exp(-2 * size) * height * height * tangents[0]


def identity(a: Array) -> Array:
    return a


def g_1997(a: Array) -> Array:
    """4σ(a) − 2, the 1997 cell's input squasher."""
    return 2 * tanh(a / 2)


def h_1997(a: Array) -> Array:
    """2σ(a) − 1, the 1997 cell's output squasher."""
    return tanh(a / 2)


NAMED: dict[str, Activation] = {
    "tanh": tanh,
    "logistic": sigmoid,
    "sigmoid": sigmoid,
    "relu": jax.nn.relu,
    "identity": identity,
}
_RAILS = ((sigmoid, (0, 1)), (tanh, (-1, 1)), (g_1997, (-2, 2)), (h_1997, (-1, 1)))
_CAREFUL: tuple[tuple[object, Activation], ...] = (
    (jnp.tanh, tanh),
    (jax.lax.tanh, tanh),
    (jax.nn.sigmoid, sigmoid),
    (jax.lax.logistic, sigmoid),
)


def resolve(activation: str | Activation) -> Activation:
    """The function that a name stands for. JAX's own tanh and sigmoid are swapped for the ones above."""
    if callable(activation):
        return next((ours for theirs, ours in _CAREFUL if activation is theirs), activation)
    if activation not in NAMED:
        raise ValueError(f"Unknown activation {activation!r}. Choose from {', '.join(NAMED)}, or pass a function.")
    return NAMED[activation]


def on_rail(value: Array, activation: Activation) -> Array:
    """Where `value` lies at a limit of `activation`, so that its slope may have underflowed."""
    if activation is jax.nn.relu:  # its zero slope is exact
        return jnp.zeros(value.shape, bool)
    low, high = next((rails for known, rails in _RAILS if known is activation), None) or (
        activation(jnp.full(value.shape[-1:], a, value.dtype)) for a in (-1e4, 1e4)
    )
    return jnp.minimum(jnp.abs(value - low), jnp.abs(value - high)) <= 2 * jnp.finfo(value.dtype).eps

"""Paths that keep each unit apart, whose flow is a product of numbers: for a member's highway, of its keep gates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from highways.probes._engine import scale
from highways.probes._engine.doubt import Sized
from highways.probes._engine.linear import Linear, Pullback
from highways.probes._engine.parts import unflatten
from highways.results.summaries import Cause


class Keep(NamedTuple):
    """The size of the factor by which one step's highway multiplies each unit, and how much of it cancelled."""

    size: Array
    cancelled: Array


def remembering(linear: Linear) -> list[int]:
    """A member's highway state; or the leaves that have a highway back to themselves, and failing that all."""
    reaches, leaves = linear.reaches("highway"), list(range(len(linear.sources)))
    return [0] if linear.after.follows_rule else [leaf for leaf in leaves if reaches[leaf][leaf]] or leaves


def keep(leaf: int, pullback: Pullback, route: str = "highway") -> Keep:
    leaves = pullback.linear.after.leaves
    ones = [(i == leaf) & (np.arange(entry.size) < entry.like.size) for i, entry in enumerate(leaves)]
    rows = [jnp.asarray(np.stack([row, row]), jnp.finfo(leaves[0].like.dtype).dtype) for row in ones]
    gauge = np.array([False, True])
    pulled = (pullback.highway(rows, gauge, leaf) if route == "highway" else pullback.total(rows, gauge))[leaf]
    size, terms = (jnp.abs(unflatten(row, leaves[leaf].like)).ravel() for row in pulled)
    return Keep(size, jax.lax.stop_gradient(terms - size))


class Product(NamedTuple):
    """A product of keeps and an upper bound of it, (2, units), in which each unit has its own exponent."""

    mantissa: Array
    exponent: Array

    @classmethod
    def one(cls, units: int, dtype: Any) -> "Product":
        return cls(jnp.ones((2, units), dtype), jnp.zeros((2, units), jnp.int32))

    def times(self, keep: Keep, lossy: Array, arithmetic: str) -> "Product":
        """In a `lossy` step a keep that reads 0 may be anything below the smallest float."""
        chex.assert_equal_shape([self.mantissa[0], *keep])
        info = jnp.finfo(arithmetic)
        coarse = 1 + float(info.eps) * (info.bits < jnp.finfo(keep.size.dtype).bits)  # a cast hidden in the step
        bound = coarse * jax.lax.stop_gradient(keep.size) + float(info.eps) * keep.cancelled
        bound = jnp.where(lossy, jnp.maximum(bound, float(info.tiny)), bound)
        product = self.mantissa * jnp.where(np.array([[True], [False]]), keep.size, bound)
        shift = scale.exponent_of(product)
        exponent = jnp.where(product == 0, -(2**30), self.exponent + shift)
        return Product(product * scale.power_of_two(-shift, product.dtype), exponent)

    def squared_norm(self, norm: str, entries: Any) -> tuple[Array, Array]:
        """Of the product and of its bound, as `squares · 4^exponent`. A complex unit has two `entries`."""
        top = self.exponent.max(axis=1)
        squares = jnp.square(self.mantissa * scale.power_of_two(self.exponent - top[:, None], self.mantissa.dtype))
        return squares.max(axis=1) if norm == "spectral" else (entries * squares).sum(axis=1), top


class Measure(NamedTuple):
    """How to measure a product of keeps. `leaves` has each leaf's number of units, and whether they are complex."""

    leaves: tuple[tuple[int, bool], ...]
    norm: str
    dtype: str
    arithmetic: str

    def of(self, backward: Callable[..., Any], any_lossy: Array) -> Sized:
        """`backward(body, first)` scans `body(carry, lag, keep, lossy)` over the lags."""

        def multiply(product: Product, lag: Array, keep: Keep, lossy: Array) -> tuple[Product, tuple[Array, Array]]:
            return product.times(keep, lossy, self.arithmetic), product.squared_norm(self.norm, entries)

        entries = np.concatenate([np.full(units, 1 + is_complex, self.dtype) for units, is_complex in self.leaves])
        squares, exponent = backward(multiply, Product.one(len(entries), self.dtype))
        value, most = scale.log10(squares, exponent, power=0.5).T
        # Where the bound is higher, a keep underflowed or its terms cancelled.
        cause = jnp.where(most <= value + 1e-3, Cause.NONE, jnp.where(any_lossy, Cause.UNDERFLOW, Cause.ROUNDING))
        return Sized(value, cause.astype(jnp.int8))


def factors(pullback: Pullback) -> list[Array]:
    """For `repeats`: each leaf's highway back to itself, and then the whole step, each applied to ones."""
    leaves = pullback.linear.after.leaves
    ones = [jnp.ones((1, leaf.size), jnp.finfo(leaf.like.dtype).dtype) for leaf in leaves]
    total = jnp.concatenate(pullback.total(ones, np.array([False])), axis=1)[0]
    return jax.lax.stop_gradient([*(keep(leaf, pullback).size for leaf in range(len(leaves))), total])


def repeats(linear: Linear, factors: list[Array], counted: Array) -> Array:
    """The most steps at which one unit has the same rounded factor as a step before.

    Such errors add up, where the sweep's shadows expect them to average out: σ(17) is 1 in float32, and its millionth
    power is 0.96. It takes about 19,000 such steps to reach 1e-3 decades.
    """
    *highways, total = factors

    def is_rounded(factor: Array) -> Array:
        return (factor != 0) & (jnp.abs(jnp.frexp(factor)[0]) != 0.5)

    rounded = [(is_rounded(size) | linear.is_gated(leaf)) & (size != 0) for leaf, size in enumerate(highways)]
    rounded.append(is_rounded(total) & linear.is_gated(None))
    # Masked steps move to the end, so that they do not part the steps on either side of them.
    order = jnp.argsort(~counted, stable=True)
    values, doubtful = (jnp.concatenate(arrays, axis=1)[order] for arrays in (factors, rounded))
    return ((values[1:] == values[:-1]) & (doubtful & counted[order, None])[1:]).sum(axis=0).max()

"""A batch of sequences, checked and laid out time first for a scan."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Steps(NamedTuple):
    """Arrays with the leading axes (T, *batch). `live` and `resets` are None where every step is ordinary."""

    xs: Array
    live: Array | None
    resets: Array | None


def lay_out(xs: Any, lengths: Any, mask: Any, resets: Any, time_major: bool, feature_axes: int) -> Steps:
    """Move time to the front, and fold `lengths` and `mask` into one flag for each step."""
    xs = jnp.asarray(xs)
    if xs.ndim <= feature_axes:
        layout = "(T, *batch, features)" if time_major else "(*batch, T, features)"
        raise ValueError(f"xs must have shape {layout}, but has {xs.shape}. For one feature pass xs[..., None].")
    leading = xs.shape[: xs.ndim - feature_axes]
    time_axis = 0 if time_major else len(leading) - 1

    def flags(name: str, value: Any) -> Array | None:
        if value is None:
            return None
        if np.shape(value) != leading:
            raise ValueError(f"{name} must have shape {leading}, one flag for each step, but has {np.shape(value)}.")
        if not isinstance(value, jax.core.Tracer) and not np.isin(np.asarray(value), (0, 1)).all():
            raise ValueError(f"{name} must hold only True and False, or 1 and 0.")
        return jnp.moveaxis(jnp.asarray(value).astype(bool), time_axis, 0)

    xs, live = jnp.moveaxis(xs, time_axis, 0), flags("mask", mask)
    if lengths is not None:
        within = _within(lengths, xs.shape[0], xs.shape[1 : len(leading)])
        live = within if live is None else live & within
    return Steps(xs, live, flags("resets", resets))


def _within(lengths: Any, steps: int, batch: tuple[int, ...]) -> Array:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(lengths))
    lengths = jnp.asarray(lengths) if traced else np.asarray(lengths)
    if lengths.shape != batch or lengths.dtype.kind not in "iu":
        raise ValueError(
            f"lengths must be integers of shape {batch}, one for each sequence, "
            f"but are {lengths.dtype} of shape {lengths.shape}."
        )
    if not traced and lengths.size and (lengths.min() < 0 or lengths.max() > steps):
        raise ValueError(f"lengths must lie in 0 … T = {steps}, but run from {lengths.min()} to {lengths.max()}.")
    return jnp.arange(steps).reshape(steps, *[1] * len(batch)) < lengths


def select(flag: Array, chosen: Any, other: Any) -> Any:
    """`chosen` where the flag of shape (*batch,) is set and `other` elsewhere, for each leaf of two pytrees."""

    def leaf(a: Array, b: Array) -> Array:
        return jnp.where(flag.reshape(flag.shape + (1,) * (jnp.ndim(b) - flag.ndim)), a, b)

    return jax.tree.map(leaf, chosen, other)


def zero_unless(flag: Array, tree: Any) -> Any:
    return select(flag, tree, jax.tree.map(jnp.zeros_like, tree))

"""A step's transposed Jacobian as a few arrays, where it is one matrix product between unit-by-unit factors.

That is so for every cell whose terms are elementwise in its pre-activations. The form has two uses. A program that
sweeps these arrays knows nothing of the model, so models of one size share it. And the gates' blocks can be summed
before they meet the rows, which takes an LSTM from four products with an n × n matrix to two, and a GRU from three
to one.

The state is cut into slabs of n entries, one for each unit: an LSTM has two, c and h.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from highways._base.devices import computed_once

Rows = list[Array]
"""Rows of a matrix, as one array (…, size of the leaf) for each leaf of a state."""

Flags = Array | np.ndarray
MOST_SLABS = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Folded:
    """Leaf j of the earlier state gets Σᵢ rowsᵢ ⊙ direct[j][i] + Σ_b (Σᵢ rowsᵢ ⊙ slopes[i, b]) · kernels[j][b].

    There i runs over the slabs. The factors come in pairs on their first axis: the value, and the sum of its terms'
    sizes, with the sign of one of them.

    Attributes:
      direct: (2, slabs, slabs of the leaf, n) for each leaf, or None where only the product reaches it.
      slopes: (2, slabs, blocks, n).
      kernels: (blocks, n, size of the leaf) for each leaf, or None where the product does not reach it.
    """

    direct: list[Array | None]
    slopes: Array
    kernels: list[Array | None]

    def folded(self, rows: Rows) -> Rows:
        """The rows one step earlier. Where there are more blocks than slabs, they are first summed into one matrix."""

        def through(kernel: Array) -> Array:
            if len(kernel) <= self.slopes.shape[1]:
                return mixed(self.slopes) @ kernel.reshape(-1, kernel.shape[-1])
            blocks = [self.slopes[0, :, b, :, None] * block for b, block in enumerate(kernel)]
            return matrix @ computed_once(functools.reduce(jnp.add, blocks)).reshape(matrix.shape[1], -1)

        def mixed(factors: Array) -> Array:
            return _mixed(matrix, factors[:1], jnp.add)

        matrix = jnp.concatenate(rows, axis=1)
        return self._leaves(rows, mixed, through, jnp.add)

    def total(self, rows: Rows, gauge: Flags) -> Rows:
        """The same for a few rows, of which those that are flagged `gauge` add the sizes of terms."""

        def add(a: Array, b: Array) -> Array:
            return a + jnp.where(gauge.reshape(-1, *[1] * (a.ndim - 1)) & ((a < 0) != (b < 0)), -b, b)

        def mixed(factors: Array) -> Array:
            chosen = jnp.where(gauge[:, None, None, None], factors[1], factors[0])
            return _mixed(jnp.concatenate(rows, axis=1), chosen, add)

        blocks = mixed(self.slopes)
        return self._leaves(rows, mixed, lambda kernel: blocks @ kernel.reshape(blocks.shape[1], -1), add)

    def in_usual_shape(self) -> "Folded":
        """With zeros added until it has the shape of a GRU's or an LSTM's, so that more models share a program."""
        _, slabs, blocks, units = self.slopes.shape
        more = (0, usual_blocks(slabs, blocks) - blocks)
        first = jnp.zeros((2, slabs, 1, units), self.slopes.dtype) if self.direct[0] is None else self.direct[0]
        kernels = jax.tree.map(lambda kernel: jnp.pad(kernel, (more, (0, 0), (0, 0))), self.kernels)
        return Folded([first, *self.direct[1:]], jnp.pad(self.slopes, ((0, 0), (0, 0), more, (0, 0))), kernels)

    # What a sweep asks of a `Pullback`. It sees the whole state as one leaf.

    def reaches(self, route: str) -> list[list[bool]]:
        return [[True]]

    def should_fold(self, rows: int) -> bool:
        return True

    def _leaves(
        self, rows: Rows, directly: Callable[..., Array], through: Callable[..., Array], add: Callable[..., Array]
    ) -> Rows:
        """Each leaf as the sum of its two parts. They are joined if the `rows` were."""
        parts = zip(jax.tree.map(directly, self.direct), jax.tree.map(through, self.kernels), strict=True)
        leaves = [functools.reduce(add, jax.tree.leaves(pair)) for pair in parts]
        return leaves if len(leaves) == len(rows) else [computed_once(jnp.concatenate(leaves, axis=1))]


def usual_blocks(slabs: int, blocks: int) -> int:
    return max(blocks, {1: 3, 2: 4}.get(slabs, 0))


def _mixed(rows: Array, factors: Array, add: Callable[[Array, Array], Array]) -> Array:
    """Σᵢ rowsᵢ ⊙ factorsᵢ over the slabs, for factors of shape (1 or rows, slabs, k, n). The result is (rows, k n)."""
    slabs = rows.reshape(len(rows), factors.shape[1], 1, -1)
    terms = [slabs[:, i] * factors[:, i] for i in range(factors.shape[1])]
    return computed_once(functools.reduce(add, terms)).reshape(len(rows), -1)

"""The transposed Jacobian of a step, as a graph: whole, along the highway, or split into highway and detours."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from highways._base import rewrite
from highways._base.graphs import Equation, Node, Rule, trace
from highways._base.trees import Tree
from highways.probes._engine import structure
from highways.probes._engine.folded import MOST_SLABS, Flags, Folded, Rows
from highways.probes._engine.parts import Block, Layout, from_row, to_row

_LONG_ROW = 2**18  # entries
_FEWEST_TO_FOLD = 32, 96  # rows, for a narrow state and for a wide one, whose weights lie outside the cache


class Linear:
    """The derivative of a step, sorted by what each part depends on.

    What depends on the weights alone is computed once, here. What depends on the moment as well are its `slopes`.
    The rest is linear in the cotangents, and is run for every row.

    Args:
      pull_back: `pull_back(moment, cotangents)` gives the cotangents of the state before the step.
      moment: the shapes of all else that the derivative depends on.
      before, after: the layouts of the states on either side of the step.
    """

    def __init__(
        self, pull_back: Callable[[Tree, list[Array]], list[Array]], moment: Tree, before: Layout, after: Layout
    ):
        self.before, self.after = before, after
        self.graph = graph = trace(pull_back, moment, [leaf.like for leaf in after.leaves])[0]
        self._moment, self.sources = graph.inputs[: -len(after.leaves)], graph.inputs[-len(after.leaves) :]
        self.on_path, varying = graph.dependents(self.sources), graph.dependents(self._moment)
        self.equations = [e for e in graph.needed(graph.outputs) if not self.on_path.isdisjoint(e.inputs)]

        read = dict.fromkeys(node for e in self.equations for node in e.inputs) | dict.fromkeys(graph.outputs)
        self._slopes = [node for node in read if node in varying and node not in self.on_path]
        of_weights = graph.dependents(node for node in graph.constants() if node.aval.shape) - varying - self.on_path
        constant = [node for node in read if node in of_weights]
        self._constants = dict(zip(constant, graph.evaluate(constant, {}), strict=True))

        marks = [equation for equation in self.equations if equation.name == "detour"]
        same_shape = [leaf.like.shape for leaf in before.leaves] == [leaf.like.shape for leaf in after.leaves]
        shortcuts = set() if same_shape else structure.shortcuts(self.equations, self.sources, graph.outputs)
        self.detours = {equation.outputs[0] for equation in marks} - shortcuts

    @property
    def slope_bytes(self) -> int:
        return sum(math.prod(node.aval.shape) * node.aval.dtype.itemsize for node in self._slopes)

    def slopes(self, moment: Tree) -> list[Array]:
        return self.graph.evaluate(self._slopes, dict(zip(self._moment, jax.tree.leaves(moment), strict=True)))

    def at(self, slopes: list[Array]) -> "Pullback":
        return Pullback(self, self._constants | dict(zip(self._slopes, slopes, strict=True)))

    def reached(self, leaf: int, route: str) -> set[Node]:
        """The nodes that a leaf of the later state reaches: by any path, by the highway, or by a detour."""
        found = self.graph.dependents([self.sources[leaf]], self.detours if route == "highway" else ())
        if route != "detour":
            return found
        inside = [node for e in self.equations if _has_detour_inside(e) for node in e.outputs]
        return self.graph.dependents(found & {*self.detours, *inside})

    def reaches(self, route: str) -> list[list[bool]]:
        """For each leaf of the later state, whether it has a path to each leaf of the earlier one."""
        found = [self.reached(leaf, route) for leaf in range(len(self.sources))]
        return [[node in nodes for node in self.graph.outputs] for nodes in found]

    def is_diagonal(self, leaf: int, route: str = "highway") -> bool:
        """Whether the paths from a leaf back to itself, over any number of steps, keep each unit apart."""
        reaches, later = self.reaches(route), range(len(self.sources))
        others = {j for j in later if reaches[leaf][j]} - {leaf}
        for _ in later:
            others |= {j for i in others for j in later if reaches[i][j]}
        nodes, units = self.reached(leaf, route), math.prod(self.after.leaves[leaf].like.shape)
        mixed = nodes - structure.unit_by_unit(self.equations, [self.sources[leaf]], nodes, units)
        if leaf in others or (output := self.graph.outputs[leaf]) in mixed:
            return False
        source = self.sources[leaf]
        return source.aval.dtype.kind != "c" or structure.is_complex_linear(self.equations, source, output, nodes)

    def has_diagonal_block(self, of: Block, wrt: Block, route: str) -> bool:
        """Whether a block is a product of numbers for each unit. A detour's is only where there is no detour."""
        reaches = np.array(self.reaches(route))
        if route == "detour":
            return not reaches.any()
        apart = len(of) == 1 or not (reaches & ~np.eye(len(reaches), dtype=bool))[list(of)].any()
        return of == wrt and apart and all(self.is_diagonal(leaf, route) for leaf in of)

    def is_gated(self, leaf: int | None) -> bool:
        """Whether a leaf's highway, or with None any path, has a factor from a gate. Its 0 or 1 may be rounded."""
        gates = [e for e in self.graph.equations if any(map(rewrite.squashes, e.everything()))]
        gated = self.graph.dependents(node for equation in gates for node in equation.outputs) - self.on_path
        equations = self.equations
        if leaf is not None:
            nodes = self.reached(leaf, "highway")
            equations = [
                e for e in self.graph.needed([self.graph.outputs[leaf]], self.detours) if e.outputs[0] in nodes
            ]
        return any(not gated.isdisjoint(equation.inputs) for equation in equations)

    @functools.cached_property
    def product(self) -> Equation | None:
        """The one matrix product of a step that has the form of `Folded`, or None."""
        products, units = [e for e in self.equations if e.name == "dot_general"], self.after.leaves[0].size
        if len(products) != 1 or self.before != self.after or not 0 < self.after.size() <= MOST_SLABS * units:
            return None
        if any(leaf.is_complex or not leaf.size or leaf.size % units for leaf in self.after.leaves):
            return None
        (product,) = products
        (slopes, kernel), (_, (batch_axes, _)) = product.inputs, product.params["dimension_numbers"]
        before, after = self.graph.dependents(self.sources, product.outputs), self.graph.dependents(product.outputs)
        fits = slopes in before and (slopes.aval.ndim, kernel.aval.ndim) == (1, 2) and not batch_axes
        apart = structure.unit_by_unit(self.equations, self.sources, before, units)
        read = {node for equation in self.equations for node in equation.inputs} | {*self.graph.outputs}
        fits &= before & read <= apart and {*self.graph.outputs} <= self.on_path
        return product if fits and structure.adds_nothing_up(self.equations, after) else None

    def kernels_read(self, leaves: slice) -> bool:
        """Whether the kernels of `Folded` depend on some leaves of the moment, such as a layer's weights or a reset."""
        assert self.product is not None
        after = self.graph.dependents(self.product.outputs)
        read = {self.product.inputs[1], *(node for e in self.equations if after & {*e.inputs} for node in e.inputs)}
        return not self.graph.dependents(self._moment[leaves]).isdisjoint(read - self.on_path)


class Pullback(NamedTuple):
    """The transposed Jacobian of one step. Its methods take rows of shape (rows, size) for each leaf.

    Rows that are flagged `gauge` add the sizes of terms where the others add the terms, so nothing cancels in them.
    """

    linear: Linear
    values: dict[Node, Array]

    def reaches(self, route: str) -> list[list[bool]]:
        return self.linear.reaches(route)

    def total(self, rows: Rows, gauge: Flags) -> Rows:
        return _each_row(lambda row, gauge: self._run(row, self._gauging(gauge)), rows, gauge)

    def highway(self, rows: Rows, gauge: Flags, leaf: int | None = None) -> Rows:
        """The paths that take no detour. With `leaf`, the rows are 0 in all the other leaves."""

        def without_detours(equation: Equation, *inputs: Array) -> Sequence[Array]:
            if equation.name == "detour":
                return [jnp.zeros_like(inputs[0])]
            return (
                equation.bind_with(without_detours, *inputs) if _has_detour_inside(equation) else equation.bind(*inputs)
            )

        def pull(row: Rows, gauge: Flags) -> Rows:
            return self._run(row, self._gauging(gauge, without_detours), cut)

        sources = self.linear.sources if leaf is None else self.linear.sources[leaf : leaf + 1]
        cut = self._zeros_beside(self.linear.graph.dependents(sources, self.linear.detours))
        return _each_row(pull, rows, gauge)

    def split(self, rows: Rows, gauge: Flags) -> tuple[Rows, Rows]:
        """The paths that take no detour in this step, and the others. No subtraction is needed, so none can cancel.

        Each cotangent is a pair, of the two kinds of path. At a detour the first joins the second.
        """

        def switching(equation: Equation, *inputs: Array) -> Sequence[Array]:
            if equation.name == "detour":
                return [jnp.where(jax.lax.axis_index("route") == 1, jax.lax.psum(inputs[0], "route"), 0)]
            return equation.bind_with(switching, *inputs) if _has_detour_inside(equation) else equation.bind(*inputs)

        def pull(row: Rows, gauge: Flags) -> Rows:
            pair = [jnp.stack([leaf, jnp.zeros_like(leaf)]) for leaf in row]
            return jax.vmap(lambda row: self._run(row, self._gauging(gauge, switching)), axis_name="route")(pair)

        pairs = _each_row(pull, rows, gauge)
        return [leaf[:, 0] for leaf in pairs], [leaf[:, 1] for leaf in pairs]

    def should_fold(self, rows: int) -> bool:
        """Whether `folded` is faster than `total` for so many rows."""
        product, layout = self.linear.product, self.linear.after
        enough = rows >= np.clip(layout.leaves[0].size, *_FEWEST_TO_FOLD)
        return enough and product is not None and product.inputs[0].aval.size > layout.size()

    def folded(self, rows: Rows) -> Rows:
        return self.factors().folded(rows)

    def factors(self) -> Folded:
        """The step must have a `product`. Its factors are what a row of ones in each slab turns into."""
        linear, product, graph = self.linear, self.linear.product, self.linear.graph
        assert product is not None
        sizes, units = [leaf.size for leaf in linear.after.leaves], linear.after.leaves[0].size
        before, after = graph.dependents(linear.sources, product.outputs), graph.dependents(product.outputs)

        def of_ones(row: list[Any], gauge: Flags) -> list[Array]:
            given = self.values | self._zeros_beside(before) | self._sources(row)
            found = graph.evaluate([product.inputs[0], *graph.outputs], given, self._gauging(gauge))
            return [factor.reshape(-1, units) for factor in found]

        def onward(row: Array) -> Rows:
            given = self.values | self._zeros_beside(after) | {product.outputs[0]: row}
            return list(map(jnp.ravel, graph.evaluate(graph.outputs, given)))

        ones = np.repeat(np.eye(sum(sizes) // units, dtype=linear.sources[0].aval.dtype), units, axis=1)
        each_slab = functools.partial(jax.vmap(of_ones, in_axes=(0, None)), np.split(ones, np.cumsum(sizes)[:-1], 1))
        slopes, *direct = jax.vmap(each_slab)(np.array([False, True]))
        (kernel,) = graph.evaluate(product.inputs[1:], self.values)
        kernels = jax.vmap(onward)(kernel.T if product.params["dimension_numbers"][0][1][0] else kernel)
        return Folded(
            [factor if node in before else None for node, factor in zip(graph.outputs, direct, strict=True)],
            slopes,
            [
                k.reshape(-1, units, k.shape[1]) if node in after else None
                for node, k in zip(graph.outputs, kernels, strict=True)
            ],
        )

    def _sources(self, row: Rows) -> dict[Node, Array]:
        return {node: from_row(part, node.aval) for node, part in zip(self.linear.sources, row, strict=True)}

    def _zeros_beside(self, reached: set[Node]) -> dict[Node, Any]:
        """Zeros for the cotangents that were not `reached`, so that nothing is computed for them."""
        read = [node for equation in self.linear.equations for node in equation.inputs] + self.linear.graph.outputs
        unreached = self.linear.on_path - reached
        return {node: np.zeros(node.aval.shape, node.aval.dtype) for node in read if node in unreached}

    def _run(self, row: Rows, rule: Rule, given: dict[Node, Array] | None = None) -> Rows:
        graph = self.linear.graph
        return list(map(to_row, graph.evaluate(graph.outputs, self.values | self._sources(row) | (given or {}), rule)))

    def _gauging(self, gauge: Flags, rule: Rule = Equation.bind) -> Rule:
        def gauging(equation: Equation, *inputs: Array) -> Sequence[Array]:
            if equation.name in ("add_any", "add", "sub") and self.linear.on_path.issuperset(equation.inputs):
                a, b = inputs
                opposed = (a * b.conj()).real < 0 if jnp.iscomplexobj(a) else (a < 0) != (b < 0)
                return equation.bind(a, jnp.where(gauge & (opposed != (equation.name == "sub")), -b, b))
            if equation.name == "conv_general_dilated":
                return rewrite.convolve(equation, *inputs)
            if equation.name == "detour" and equation.outputs[0] not in self.linear.detours:
                return inputs
            return rule(equation, *inputs)

        return gauging


def _each_row(pull: Callable[[Rows, Flags], Rows], rows: Rows, gauge: Flags) -> Rows:
    """On a CPU, long rows go one at a time, so that what is computed from one stays in the cache."""
    if jax.default_backend() == "cpu" and sum(leaf.shape[1] for leaf in rows) >= _LONG_ROW:
        return jax.lax.map(lambda one: pull(*one), (rows, gauge))
    return jax.vmap(pull)(rows, gauge)


def _has_detour_inside(equation: Any) -> bool:
    return equation.name != "detour" and any(inner.name == "detour" for inner in equation.everything())

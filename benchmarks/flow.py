"""The methods of `gradient_flow` beside the idiom, on an LSTM's h→h block over 1,000 steps.

python -m benchmarks.flow [FILE ...]       each FILE adds trained PyTorch weights to the unfavourable cases
"""

import math
import resource
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import highways as hw
from benchmarks.timing import machine, ms, race, table
from highways.interop.files import read_weights


@jax.jit
def idiom(cell: Any, xs: jax.Array) -> jax.Array:
    """The best short script: `jax.jacrev` of h_T with respect to zeros added to every h_t. It underflows."""

    def last(nudges: jax.Array) -> jax.Array:
        def step(carry: Any, now: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
            x, nudge = now
            return cell((carry[0], carry[1] + nudge) if isinstance(carry, tuple) else carry + nudge, x)[0], None

        return jax.tree.leaves(jax.lax.scan(step, cell.initialize_carry(xs.shape[1:]), (xs, nudges))[0])[-1]

    return jnp.sqrt(jnp.sum(jax.jacrev(last)(jnp.zeros((len(xs), cell.hidden_features))) ** 2, axis=(0, 2)))


def lstm(width: int, **options: Any) -> Any:
    return hw.LSTMCell(8, width, rngs=nnx.Rngs(0), **options)


def noise(cell: Any, steps: int = 1000) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (steps, cell.in_features))


def measuring(cell: Any, method: str, steps: int = 1000) -> Any:
    return partial(hw.gradient_flow, cell, noise(cell, steps), of="h", wrt="h", method=method)


def against_the_idiom(name: str, cell: Any) -> list[str]:
    methods = {method: measuring(cell, method) for method in ("exact", "auto", "sketch")}
    times = race({"idiom": partial(idiom, cell, noise(cell)), **methods}, cell.hidden_features / 12)
    gap = np.max(np.abs(methods["auto"]().log10_norm - methods["exact"]().log10_norm))
    return [
        name,
        ms(times["idiom"]),
        *(f"{times['idiom'] / times[method]:.1f}×" for method in methods),
        f"{times['auto'] / times['exact']:.2f}",
        f"{gap:.0e}",
    ]


def own_steps(member: Any) -> None:
    """A user's code is traced at every call, so that it is never stale."""

    class Mine(hw.LSTMCell):
        pass

    def step(carry: Any, x: jax.Array) -> Any:
        return member(carry, x)

    closure = partial(hw.gradient_flow, step, noise(member), carry=member.initialize_carry((8,)), of=1, wrt=1)
    subclass = Mine(8, member.hidden_features, rngs=nnx.Rngs(0))
    times = race(
        {"a member": measuring(member, "auto"), "a subclass": measuring(subclass, "auto"), "a closure": closure}
    )
    print("A repeated call at width 32:", ", ".join(f"{ms(seconds)} for {name}" for name, seconds in times.items()))


def main(files: list[str]) -> None:
    warnings.filterwarnings("ignore", ".*method=.exact", hw.PrecisionWarning)  # jacfwd underflows
    machine()
    start = time.perf_counter()
    jax.block_until_ready(measuring(lstm(2048), "sketch")())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"A sketch at width 2,048, with building and compiling: {time.perf_counter() - start:.0f} s, "
        f"{peak / 1e9:.1f} GB"
    )

    narrow = lstm(32)
    times = race(
        {
            "exact": measuring(narrow, "exact"),
            "jacfwd": measuring(narrow, "jacfwd"),
            "long": measuring(narrow, "exact", 10_000),
        }
    )
    print(f"Width 32: exact takes {ms(times['exact'])}, and jacfwd {times['jacfwd'] / times['exact']:.0f} times that")
    print(f"Ten times the length takes {times['long'] / times['exact']:.1f} times the time")
    compiled = (
        jax.jit(partial(hw.gradient_flow, of="h", wrt="h", method="exact")).lower(lstm(256), noise(narrow)).compile()
    )
    held = compiled.memory_analysis().temp_size_in_bytes / (4 * 1000)
    print(f"Width 256: exact holds as much as {held / 512:.1f} T states, or {held / 256**2:.2f} T Jacobians")

    own_steps(narrow)

    long = {"keep_bias": math.log(1000), "write_bias": -math.log(1000)}
    cases = {f"default, {width}": lstm(width) for width in (32, 256, 512)}
    cases |= {f"long-memory, {width}": lstm(width, **long) for width in (32, 256, 512)}
    for width in (32, 256, 512):
        cases[f"long-memory GRU, {width}"] = hw.GRUCell(8, width, keep_bias=long["keep_bias"], rngs=nnx.Rngs(0))
    cases["orthogonal linear, 256"] = hw.RNNCell(8, 256, activation="identity", rngs=nnx.Rngs(0))
    for path in map(Path, files):
        cell = hw.from_torch(read_weights(path)).cells[-1]
        cases[f"{path.stem}, {cell.hidden_features}"] = cell
    headers = ["cell, width", "idiom", "exact", "auto", "sketch", "auto's time / exact's", "auto − exact, decades"]
    table(headers, (against_the_idiom(*case) for case in cases.items()))


if __name__ == "__main__":
    main(sys.argv[1:])

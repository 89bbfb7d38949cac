"""The exact sweep, on only as many rows as the matrix has rank.

A rotation of the rows changes no norm of any block of columns. So now and then the rows are rotated to their
singular directions and the negligible ones are dropped. What was dropped lives on, as random combinations added
to the rounding rows. If those ever grow to matter, the sweep goes back to the last lag at which it had all rows.

The number of rows depends on the values, so the host drives this, and it needs concrete arrays.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import threadpoolctl
from jax import Array

from highways.probes import memory, scale, sweep
from highways.probes.parts import Block
from highways.probes.result import Cause, Measured
from highways.probes.setup import Job, Setup
from highways.probes.sweep import Swept

FEWEST_WORTHWHILE = 96  # rows
_NEGLIGIBLE = 1.5e-3  # of the norm, for all that is dropped at once
# A dropped share r adds r²/2 to the norm, so 1e-3 decades allow r = 0.07. Seven guard rows that read 0.01 are
# that far off about once in 100,000 times.
_ALARM = 0.01
_GUARD_ROWS = 7
_FEWEST_ROWS = 8
_FIRST_LOOK = 32


class _Progress(NamedTuple):
    """A sweep up to some lag: its rows there, and for every lag so far the size and the cause of doubt."""

    swept: Swept
    size: Array
    cause: Array


def worthwhile(setup: Setup, rows: int) -> bool:
    """Whether the saving can repay the extra compilations, and the whole batch fits in memory at once."""
    if setup.traced or rows < FEWEST_WORTHWHILE or setup.batch.steps < 128 or setup.layout.arithmetic != setup.dtype:
        return False
    per_sequence = setup.layout.size() * (32 * rows + 4 * setup.batch.steps * np.dtype(setup.dtype).itemsize)
    return setup.sequences * per_sequence < memory.available() / 4


def measure(setup: Setup, of: Block, wrt: Block, norm: str, log10_divisor: float) -> Measured:
    full, end = setup.layout.size(of), setup.batch.steps + 1
    moments, overflow_step, progress = setup.run(_begin, rows=full, of=of)
    length = setup.batch.steps if setup.batch.each.length is None else np.asarray(setup.batch.each.length)[:, None]
    counted = (np.arange(end) <= length) & (np.asarray(overflow_step)[:, None] < 0)

    def advance(progress: _Progress, rows: int, first: int, last: int) -> _Progress:
        settings = {"count": rows, "wrt": wrt, "norm": norm}
        return setup.run(_advance, rows=rows, each=(moments, progress), shared=(first, last), **settings)

    random = np.random.default_rng(0)
    rows, lag, look, whole = full, 0, _FIRST_LOOK, (progress, 0)
    while lag < end:
        progress = advance(progress, rows, lag, look)
        if rows == full:
            whole = progress, look
        elif ((np.asarray(progress.cause) == Cause.ROUNDING) & counted)[:, lag:look].any():
            progress = advance(whole[0], full, whole[1], end)
            break
        lag = look
        if lag < end:
            with _blas().limit(limits=1, user_api="blas"):  # its idle threads would spin, and slow XLA's
                swept, rows, wait = _shrink(progress.swept, rows, counted[:, lag], random)
            progress = progress._replace(swept=swept)
            look = lag + max(8, math.ceil(min(wait * lag, end)))
            look = look if look < 0.9 * end else end
    return setup.run(_finish, rows=1, each=Measured(*progress[1:], overflow_step), log10_divisor=log10_divisor)


def _shrink(swept: Swept, rows: int, needed: np.ndarray, random: np.random.Generator) -> tuple[Swept, int, float]:
    """Drop what is negligible in every sequence that is `needed`.

    Returns:
      The rows, their number, and the time until half of them are likely to be negligible, as a share of the lag.
    """
    if rows <= _FEWEST_ROWS:
        return swept, rows, math.inf
    stacked = np.concatenate(swept.rows, axis=-1)
    matrix = np.nan_to_num(stacked[:, :rows], posinf=0, neginf=0) * needed[:, None, None]
    tiny = np.finfo(stacked.dtype).tiny
    matrix /= np.maximum(np.abs(matrix).max(axis=(1, 2), keepdims=True), tiny)
    pairs = [scipy.linalg.eigh(own @ own.T, driver="evd", check_finite=False) for own in matrix]
    squares, basis = map(np.stack, zip(*pairs, strict=True))
    total = np.maximum(squares.sum(axis=1, keepdims=True), tiny)
    tail = np.sqrt(np.abs(np.cumsum(squares, axis=1) / total).max(axis=0))[::-1]  # tail[k]: the share beyond k rows

    kept = rows
    while kept > _FEWEST_ROWS and tail[_half(kept)] <= _NEGLIGIBLE:
        kept = _half(kept)
    # Singular values part exponentially with the lag, which tells when to look again.
    fallen = min(math.log(max(float(tail[_half(kept)]), 1e-300)), -1e-3) if kept > _FEWEST_ROWS else -1e-300
    wait = max(1.1 * math.log(_NEGLIGIBLE) / fallen - 1, 0.25)
    if kept == rows:
        return swept, rows, wait

    weight = sweep.TOLERANCE / _ALARM / sweep.roundoff(stacked.dtype)
    mixes = weight * random.standard_normal((_GUARD_ROWS, rows - kept), stacked.dtype) @ basis[..., :-kept].mT
    shadows = stacked[:, rows:-1]
    with np.errstate(all="ignore"):  # a sequence that has overflowed is flagged as such
        rotated = np.concatenate([basis[..., -kept:].mT, mixes], axis=1) @ stacked[:, :rows]
        rotated[:, kept:] += shadows[:, np.arange(_GUARD_ROWS) % shadows.shape[1]]
    shrunk = np.concatenate([rotated, stacked[:, -1:]], axis=1)
    leaves = np.split(shrunk, np.cumsum([leaf.shape[-1] for leaf in swept.rows])[:-1], axis=-1)
    return swept._replace(rows=leaves), kept, wait


@functools.cache
def _blas() -> Any:
    return threadpoolctl.ThreadpoolController()


def _half(rows: int) -> int:
    """The largest power of two below `rows`. Each number of rows is a compilation, so there are few."""
    return 2 ** ((rows - 1).bit_length() - 1)


def _begin(job: Job, *, of: Block) -> tuple[Any, Array, _Progress]:
    system = job.system()
    path, lags = system.run(), system.steps + 1
    first = sweep.start(system, sweep.identity(system, of), of)
    progress = _Progress(first, jnp.zeros(lags, system.dtype), jnp.zeros(lags, jnp.int8))
    return system.moments(path, lags), path.overflow_step, progress


def _advance(job: Job, *, count: int, wrt: Block, norm: str) -> _Progress:
    system, (moments, progress) = job.system(), job.case.own

    def body(lag: Array, progress: _Progress) -> _Progress:
        swept, view = sweep.visit(progress.swept, count, lag, wrt)
        size = scale.log10(sweep.squared_norm(view.rows, norm), view.exponent, power=0.5)
        error = sweep.errors(view, job.dtype)
        # The alarm must sound even where underflow is the greater doubt.
        cause = jnp.where(error.rounding <= size + math.log10(sweep.TOLERANCE), error.cause(size), Cause.ROUNDING)
        swept = sweep.pull_back(system, swept, jax.tree.map(lambda array: array[lag], moments))
        return _Progress(swept, progress.size.at[lag].set(size), progress.cause.at[lag].set(cause.astype(jnp.int8)))

    return jax.lax.fori_loop(*job.case.common, body, progress)


def _finish(job: Job, *, log10_divisor: float) -> Measured:
    return job.case.own.finish(job.system().length, log10_divisor)

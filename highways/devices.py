"""Seeds side by side, spread over every visible device of every host."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def spread(tree: Any) -> Any:
    """Shard each array's first axis. If the devices do not divide it, the last entry is repeated until they do."""
    if jax.device_count() == 1:
        return jax.device_put(tree)

    def leaf(array: Any) -> jax.Array:
        array = np.asarray(array)
        padded = np.concatenate([array, np.repeat(array[-1:], -len(array) % jax.device_count(), axis=0)])
        return jax.make_array_from_callback(padded.shape, NamedSharding(_mesh(), PartitionSpec("seeds")), padded.__getitem__)

    return jax.tree.map(leaf, tree)


def gather(tree: Any, count: int) -> Any:
    """The first `count` entries of arrays that were spread, on every host."""
    if jax.process_count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(lambda array: np.asarray(array)[:count], tree)


def over_seeds(function: Callable[[Any, Any], Any], batch_size: int | None = None) -> Callable[[Any, Any], Any]:
    """Compile `function(own, shared)` for arrays `own` that were spread. Devices never wait for each other.

    Each device takes its seeds together under `vmap`, or `batch_size` of them at a time.
    """

    def local(own: Any, shared: Any) -> Any:
        count = len(jax.tree.leaves(own)[0])
        size = max(n for n in range(1, min(batch_size or count, count) + 1) if count % n == 0)
        if size == 1:
            return jax.lax.map(lambda one: function(one, shared), own)
        return jax.lax.map(lambda one: function(one, shared), own, batch_size=size)

    if jax.device_count() == 1:
        return jax.jit(local)
    seeds = PartitionSpec("seeds")
    return jax.jit(jax.shard_map(local, mesh=_mesh(), in_specs=(seeds, PartitionSpec()), out_specs=seeds, check_vma=False))


def is_writer() -> bool:
    """Of several hosts, only the first writes and prints."""
    return jax.process_index() == 0


def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("seeds",))


def join_hosts() -> None:
    """Join the other hosts of a cluster, if the environment names a coordinator. It must precede any use of JAX."""
    if "JAX_COORDINATOR_ADDRESS" not in os.environ or jax.distributed.is_initialized():
        return
    count, index = (os.environ.get(name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
    jax.distributed.initialize(num_processes=int(count) if count else None, process_id=int(index) if index else None)

"""Time several functions in turns, so that a drift of the machine touches them alike."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax


def race(functions: dict[str, Callable[[], Any]], seconds: float = 2.0) -> dict[str, float]:
    """The median warm time of each function, over at least 3 turns and as many as fit in `seconds`."""
    for function in functions.values():
        jax.block_until_ready(function())
    times: dict[str, list[float]] = {name: [] for name in functions}
    end, turns = time.perf_counter() + seconds, 0
    while turns < 3 or time.perf_counter() < end:
        for name, function in functions.items():
            start = time.perf_counter()
            jax.block_until_ready(function())
            times[name].append(time.perf_counter() - start)
            if times[name][-1] > 0.1:
                _wait_until_idle()
        turns += 1
    return {name: statistics.median(own) for name, own in times.items()}


def _wait_until_idle() -> None:
    """XLA frees a program's memory after it has given the result. For 2 GB the next function would wait 0.2 s."""
    for _ in range(50):
        start = time.process_time()
        time.sleep(0.02)
        if time.process_time() - start < 0.005:
            return


def machine() -> None:
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"jax {jax.__version__}"
    )


def table(headers: list[str], rows: Iterable[list[Any]]) -> None:
    """Markdown, a row at a time."""
    print(f"\n| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.{2 if seconds < 0.002 else 1 if seconds < 0.02 else 0}f} ms"

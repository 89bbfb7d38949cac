"""The forget gate: claim 14."""

import itertools
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from analysis import draw
from analysis.command import main
from analysis.measures import count, needed, share, solved
from analysis.results import Results
from analysis.section import Outcome, Section
from experiments import forget_gate
from experiments.study import Row

section = Section(forget_gate, "The forget gate")
WITHOUT, WITH = ("lstm-1997", "lstm-no-forget"), ("lstm", "lstm-peephole")
WARM_UP = 100  # symbols, as in the task's own test


def _growths(results: Results, members: tuple[str, ...]) -> np.ndarray:
    """Each seed's largest state after the whole stream, over that after a tenth of it."""
    rows = [row for member in members for row in results.select("trial", member=member)]
    return np.array(
        [row["largest_state"][-1] / row["largest_state"][row["symbols"].index(row["stream"] // 10)] for row in rows]
    )


def _errors(rows: list[Row]) -> float:
    return float(np.median([row["errors"][-1] - row["errors"][row["symbols"].index(WARM_UP)] for row in rows]))


@section.check(14, "state")
def grows(results: Results) -> Outcome:
    """Without a forget gate, the largest |c| grows at least fivefold from symbol 10,000 to 100,000, in every seed."""
    growths = _growths(results, WITHOUT)
    return growths.min() >= 5, f"it grows {growths.min():.1f} to {growths.max():.1f} times"


@section.check(14, "state")
def cured(results: Results) -> Outcome:
    """With a forget gate, with and without peepholes, it grows less than twofold in most seeds, and most seeds solve
    the task."""
    trials = {member: results.select("trial", member=member) for member in WITH}
    passed = np.mean(_growths(results, WITH) < 2) > 0.5 and share([*itertools.chain(*trials.values())]) > 0.5
    return passed, "; ".join(
        f"{member}: {np.sum(_growths(results, (member,)) < 2)} stay bounded, and {solved(rows)} solve it"
        for member, rows in trials.items()
    )


@section.check(14, "sequences")
def gru_as_good(results: Results) -> Outcome:
    """On that stream a GRU with fewer weights solves as many seeds as the LSTM, in at most twice the sequences."""
    gru, lstm = (results.select("trial", member=member) for member in ("gru", "lstm"))
    passed = (
        gru[0]["parameters"] < lstm[0]["parameters"] and share(gru) >= share(lstm) and needed(gru) <= 2 * needed(lstm)
    )
    return passed if share(lstm) else None, " against ".join(
        f"{solved(rows)} in {count(needed(rows))} with {rows[0]['parameters']:,} weights" for rows in (gru, lstm)
    )


@section.figure()
def state(results: Results, ax: Axes) -> None:
    """The largest size of any cell’s state so far, along a fresh stream. A GRU’s state cannot exceed 1."""
    draw.curves(ax, results.groups("trial", "member"), "symbols", "largest_state")
    ax.set(xscale="log", yscale="log", xlabel="symbols read", ylabel="largest |c|, or the GRU’s |h|")
    draw.legend(ax)


@section.figure()
def errors(results: Results, ax: Axes) -> None:
    """Wrong predictions so far, along the same stream. Training met a fresh state only once, so the start is hard."""
    draw.curves(ax, results.groups("trial", "member"), "symbols", "errors")
    ax.set_yscale("symlog", linthresh=1, linscale=0.5)
    ax.set(xscale="log", xlabel="symbols read", ylabel="wrong predictions", ylim=(-0.2, None))
    draw.legend(ax)


@section.figure()
def sequences(results: Results, ax: Axes) -> None:
    """Training until at most 1% of 512 fresh streams have an error among 1,000 symbols."""
    draw.trials(ax, results.groups("trial", "member"), label="training stretches of 100 symbols")


@section.table()
def members(results: Results) -> Iterator[Row]:
    """Medians over seeds. Errors are counted after the first 100 symbols of the stream."""
    for member, rows in results.groups("trial", "member").items():
        yield {
            "member": member,
            "parameters": rows[0]["parameters"],
            "solved": solved(rows),
            "stretches": count(needed(rows), f"over {rows[0]['budget']:,}"),
            "test loss": f"{np.median([row['loss'] for row in rows]):.4f}",
            "baseline": f"{rows[0]['baseline']:.2f}",
            "largest state": count(np.median([row["largest_state"][-1] for row in rows])),
            "errors": count(_errors(rows)),
        }


if __name__ == "__main__":
    main([section])

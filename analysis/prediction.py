"""Does flow predict learning? Claims 6 and 13."""

import math
from collections import defaultdict
from collections.abc import Iterator

from matplotlib.axes import Axes
from scipy.stats import spearmanr

from analysis import draw
from analysis.command import main
from analysis.measures import at, count, horizon, share, size, solved
from analysis.results import Results
from analysis.section import Outcome, Section
from experiments import prediction
from experiments.study import Row
from highways.plots import member_style

section = Section(prediction, "Does flow predict learning?")
NONE_LEARNED, NO_HORIZON = 3, 40_000  # where the figure puts these, off its scales


def _longest(results: Results, member: str, variant: str) -> int:
    """The longest lag that most seeds solve, or 0."""
    climbed = results.groups("trial", "lag", member=member, variant=variant)
    return max((lag for lag, rows in climbed.items() if share(rows) > 0.5), default=0)


def _pairs(results: Results) -> dict[tuple[str, str], tuple[float, int]]:
    return {
        (member, variant): (
            horizon(results.select("flow", member=member, variant=variant)),
            _longest(results, member, variant),
        )
        for member, variant in results.groups("trial", "member", "variant")
    }


@section.check(6, "horizon-and-lag")
def usual_lstm_learns(results: Results) -> Outcome:
    """An LSTM with the usual biases learns a lag of 100 in most seeds."""
    usual, biased = (_longest(results, "lstm", variant) for variant in ("default", "long-memory"))
    return usual >= 100, f"its longest lag is {usual:,}, and with the long-memory biases {biased:,}"


@section.check(13, "horizon-and-lag")
def with_todays_recipe(results: Results) -> Outcome:
    """With Adam and the long-memory biases the 1997 cell learns a lag of 1,000, and an RNN does not learn 100."""
    lstm, rnn = _longest(results, "lstm-1997", "long-memory"), _longest(results, "rnn", "default")
    return lstm >= 1000 and rnn < 100, f"their longest lags are {lstm:,} and {rnn:,}"


@section.figure()
def horizon_and_lag(results: Results, ax: Axes) -> None:
    """The horizon at initialisation against the longest lag learned. Open markers have the long-memory biases.
    Markers that would coincide are moved apart a little."""
    taken: dict[tuple[int, int], int] = defaultdict(int)
    for (member, variant), (reach, lag) in _pairs(results).items():
        x, y = min(reach, NO_HORIZON), lag or NONE_LEARNED
        place = round(4 * math.log10(x)), lag
        crowd = taken[place] = taken[place] + 1
        look: Row = member_style(member) | {"linestyle": "", "markersize": 6.5}
        look |= {"label": member} if variant == "default" else {"fillstyle": "none"}
        ax.plot(x * 1.4 ** ((crowd - 1) // 3), y * 1.25 ** (crowd % 3 - 1), **look)
    ax.plot([10, 10_000], [10, 10_000], color="#CCCCCC", linewidth=1, zorder=0, label="equal")
    ax.set(xscale="log", yscale="log", xlabel="horizon of the whole state (steps)", ylabel="longest lag learned")
    ax.set_xticks([10, 100, 1000, NO_HORIZON], ["10", "100", "1,000", "over 10,000"])
    ax.set_yticks([NONE_LEARNED, 10, 30, 100, 1000, 10_000], ["none", "10", "30", "100", "1,000", "10,000"])
    ax.minorticks_off()
    draw.legend(ax)


@section.figure("default", "long-memory")
def initial(results: Results, ax: Axes, variant: str) -> None:
    """The flow at initialisation on the task’s own sequences, with the {} biases."""
    draw.flows(ax, results.groups("flow", "member", variant=variant), "whole state, rms norm, total")


@section.table()
def agreement(results: Results) -> Iterator[Row]:
    """Spearman’s rank correlation of the horizon with the longest lag learned."""
    pairs = list(_pairs(results).values())
    if len(pairs) > 2:
        found = spearmanr(*zip(*pairs, strict=True))
        yield {"members and variants": len(pairs), "ρ": f"{found.statistic:.2f}", "p": f"{found.pvalue:.1g}"}


@section.table()
def members(results: Results) -> Iterator[Row]:
    """Each member and variant, with the seeds that solved each lag it was given."""
    for (member, variant), (reach, lag) in _pairs(results).items():
        flows = results.select("flow", member=member, variant=variant)
        climbed = results.groups("trial", "lag", member=member, variant=variant)
        yield {
            "member": member,
            "variant": variant,
            "horizon": count(reach, f"over {flows[0]['lag']:,}"),
            "last flow": size(at(flows, flows[0]["lag"])),
            "longest lag": lag or "none",
        } | {f"{each:,}": solved(climbed[each]) if each in climbed else "" for each in climbed[min(climbed)][0]["lags"]}


if __name__ == "__main__":
    main([section])

"""Real sequences: claims 6 and 14."""

import math
from collections.abc import Iterator

from matplotlib.axes import Axes

from analysis import draw
from analysis.command import main
from analysis.measures import at, count, horizon, median, size
from analysis.results import Results
from analysis.section import Outcome, Section
from experiments import real_sequences
from experiments.study import Row

section = Section(real_sequences, "Real sequences")
DATA = ("images", "text")
BIT = math.log(2)


def _lstm(results: Results, data: str, part: str) -> list[Row]:
    return results.select("flow", data=data, member="lstm", of=part)


def _reach(rows: list[Row]) -> str:
    return count(horizon(rows), f"over {real_sequences.STEPS}")


@section.check(6, "c-and-h-text")
def trained_c(results: Results) -> Outcome:
    """After training, on images and on text, the flow from c to c at lag 100 is within a factor of 10 of 1."""
    values = {data: at(_lstm(results, data, "c"), 100) for data in DATA}
    return max(map(abs, values.values())) < 1, ", ".join(f"{size(value)} on {data}" for data, value in values.items())


@section.check(6, "c-and-h-text")
def trained_c_outlasts_h(results: Results) -> Outcome:
    """After training, the flow from c to c at lag 100 is at least twice that from h to h, on both."""
    gaps = {data: at(_lstm(results, data, "c"), 100) - at(_lstm(results, data, "h"), 100) for data in DATA}
    return min(gaps.values()) >= math.log10(2), ", ".join(f"{size(gap)} times on {data}" for data, gap in gaps.items())


@section.check(14, "learning-text")
def gru_as_good(results: Results) -> Outcome:
    """On images and on text, a GRU with fewer weights has a median held-out loss at most 1.05 times the LSTM’s."""
    pairs = {data: [results.select("trial", data=data, member=member) for member in ("gru", "lstm")] for data in DATA}
    ratios = {data: median(gru, "loss") / median(lstm, "loss") for data, (gru, lstm) in pairs.items()}
    fewer = all(gru[0]["parameters"] < lstm[0]["parameters"] for gru, lstm in pairs.values())
    return fewer and max(ratios.values()) <= 1.05, ", ".join(f"{ratio:.2f} on {data}" for data, ratio in ratios.items())


@section.figure(*DATA)
def learning(results: Results, ax: Axes, data: str) -> None:
    """Learning curves on held-out {}."""
    label = {"images": "bits an image", "text": "bits a character"}[data]
    draw.learning(ax, results.groups("trial", "member", data=data), f"cross-entropy ({label})", BIT)


@section.figure(*DATA)
def flow(results: Results, ax: Axes, data: str) -> None:
    """How far back the trained models’ gradients reach, on held-out {}."""
    draw.flows(ax, results.groups("flow", "member", data=data, of="all"), "whole state, rms norm, total")


@section.figure(*DATA)
def c_and_h(results: Results, ax: Axes, data: str) -> None:
    """The two parts of the LSTM’s state, trained on {}."""
    draw.flows(ax, {f"{part}→{part}": _lstm(results, data, part) for part in "ch"}, "rms norm, total")


@section.table()
def members(results: Results) -> Iterator[Row]:
    """Medians over seeds, on held-out data. The horizon is that of the whole state after training."""
    for (data, member), rows in results.groups("trial", "data", "member").items():
        yield {
            "data": data,
            "member": member,
            "parameters": rows[0]["parameters"],
            "accuracy": f"{1 - median(rows, 'wrong'):.1%}",
            "bits": f"{median(rows, 'loss') / BIT:.2f}",
            "baseline’s bits": f"{rows[0]['baseline'] / BIT:.2f}",
            "horizon": _reach(results.select("flow", data=data, member=member, of="all")),
        }


if __name__ == "__main__":
    main([section])

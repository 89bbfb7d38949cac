"""The command line of the report, and of each study's own page."""

import io
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from analysis.claims import Claim, claims
from analysis.markdown import markdown
from analysis.page import page
from analysis.results import ResultsError
from analysis.section import Findings, Section
from experiments.study import COMMITTED, QUICK


@dataclass(frozen=True)
class Flags:
    """Build one self-contained page, OUT/index.html, from stored results. The figures are also written as PDF."""

    out: Path | None = None
    """By default runs/report, or runs/NAME for one study."""
    results: Path | None = None
    """The folder of results: by default experiments/results, or with --quick runs/quick-results."""
    quick: bool = False
    """Read the results of quick runs."""
    docs: Path | None = None
    """Also write results.md and its figures into this folder. That takes all studies, run in full."""


def main(sections: list[Section], args: list[str] | None = None) -> None:
    flags = tyro.cli(Flags, args=args)
    out = flags.out or Path("runs", "report" if len(sections) > 1 else sections[0].name)
    try:
        found = [section.evaluate(flags.results or (QUICK if flags.quick else COMMITTED)) for section in sections]
        if flags.docs and (len(found) == 1 or any(findings.results.quick for findings in found)):
            sys.exit("--docs takes the whole report, from full runs: python -m analysis.report --docs docs")
        judged = claims([check for findings in found for check in findings.checks])
        _write(out, flags.docs, judged, found)
    except (ResultsError, OSError) as error:
        sys.exit(str(error))
    print(out / "index.html")


def _write(out: Path, docs: Path | None, judged: list[Claim], found: list[Findings]) -> None:
    figures = {name: figure for findings in found for name, figure in findings.figures()}
    (out / "figures").mkdir(parents=True, exist_ok=True)
    images = {}
    for name, figure in figures.items():
        figure.savefig(image := io.BytesIO(), format="png", dpi=150, bbox_inches="tight")
        figure.set_layout_engine("none")  # laid out once, for both formats
        figure.savefig(out / "figures" / f"{name}.pdf", bbox_inches="tight")
        images[name] = image.getvalue()
    (out / "index.html").write_text(page(judged, found, images), encoding="utf-8")
    if docs:
        text, shown = markdown(judged, found)
        (docs / "figures").mkdir(parents=True, exist_ok=True)
        (docs / "results.md").write_text(text, encoding="utf-8")
        for name in shown:
            (docs / "figures" / f"{name}.png").write_bytes(images[name])

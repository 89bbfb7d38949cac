"""This checkout beside the first release, which is taken from git: the default run, and a training step.

python -m benchmarks.release [flow] [training]
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

import highways as hw
from benchmarks.timing import machine, ms, table
from benchmarks.training_step import SIZES

RELEASE, ROOT = "b4a9937", Path(__file__).parent.parent
_TRAINING = "import json; from benchmarks.training_step import alone; print(json.dumps(alone()))"


def python(package: Path, work: Path, *arguments: str) -> tuple[float, float, str]:
    """The seconds, peak bytes and output of a fresh Python that imports highways from `package`."""
    environment = os.environ | {"PYTHONPATH": f"{package}{os.pathsep}{ROOT}", "XDG_CACHE_HOME": str(work / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=work, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output.decode()


def flow(release: Path, work: Path) -> None:
    for package in (release, ROOT):  # so that neither pays for Python's bytecode
        python(package, work, "-c", "import highways.cli.flow, highways.plots; from highways import *")
    runs = {"release": release, "empty cache": ROOT, "second run": ROOT}
    turns = []
    for _ in range(3):
        shutil.rmtree(work / "cache", ignore_errors=True)
        command = "-m", "highways", "flow", "--overwrite", "--out"
        turns.append([python(package, work, *command, name)[:2] for name, package in runs.items()])
    found = np.median(turns, axis=0)
    table(
        ["`highways flow`", "time", "times faster", "peak memory"],
        (
            [name, f"{s:.1f} s", f"{found[0, 0] / s:.2f}", f"{b / 1e9:.2f} GB"]
            for name, (s, b) in zip(runs, found, strict=True)
        ),
    )

    old, new = (hw.load_run(work / name) for name in ("release", "empty cache"))
    assert [(r.kind, r.labels) for r in old.records] == [(r.kind, r.labels) for r in new.records if r.kind != "gains"]
    gaps, changed = {False: 0.0, True: 0.0}, 0
    for before, after in zip(old.select(), new.select(), strict=True):
        both = before["resolved"] & after["resolved"] & np.isfinite(before["log10_norm"])
        gap = np.abs(before["log10_norm"][both] - after["log10_norm"][both]).max()
        chaotic = bool(after["chaotic"])
        gaps[chaotic], changed = max(gaps[chaotic], gap), changed + (before["verdict"] != after["verdict"])
    print(
        f"\nThe same {len(old.records)} records, with {changed} other verdicts. Values differ by at most "
        f"{gaps[False]:.0e} decades, and by {gaps[True]:.1g} in chaotic records."
    )
    for flags in ("--hiden 3", "--seeds 0", "--inputs missing.npy", "--members lsmt"):
        print(f"{flags} is refused in {python(ROOT, work, '-m', 'highways', 'flow', *flags.split())[0]:.2f} s")


def training(release: Path, work: Path) -> None:
    turns = np.array([json.loads(python(package, work, "-c", _TRAINING)[2]) for package in (release, ROOT) * 2])
    old, new = turns[0::2].min(axis=0), turns[1::2].min(axis=0)
    table(
        ["batch, steps, inputs, width", "time", "time / the release's", "memory / the release's"],
        ([size, ms(b[0]), *(f"{ratio:.2f}" for ratio in b / a)] for size, a, b in zip(SIZES, old, new, strict=True)),
    )


if __name__ == "__main__":
    machine()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "highways"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(release := Path(folder, "package"), filter="data")
        for name in sys.argv[1:] or ("flow", "training"):
            {"flow": flow, "training": training}[name](release, Path(folder))

"""The docs' examples, the layout of the package, and lowering for hardware that need not be here."""

import ast
import importlib.util
import re
from pathlib import Path

import jax
import pytest
from conftest import normal, random_cell
from flax import nnx

import highways as hw

ROOT = Path(__file__).parent.parent
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text(encoding="utf-8")
]
MAY_IMPORT = {
    "family": set(),
    "probes": {"own_code"},
    "tasks": set(),
    "networks": {"family", "own_code"},
    "interop": {"family", "networks"},
    "plots": {"results"},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::highways.PrecisionWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        if "torch." not in block or importlib.util.find_spec("torch"):
            exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 1


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    nodes = [node for path in ROOT.glob(f"highways/{package}/*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    names = [f"{node.module}.{node.names[0].name}".split(".") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name[1] for name in names if name[0] == "highways"} == MAY_IMPORT[package] | {package}


@pytest.mark.slow
@pytest.mark.parametrize("member", hw.MEMBERS)
def test_export_for_cuda_and_tpu(member):
    nets = random_cell(member), nnx.eval_shape(lambda: hw.make_stack(member, 3, 2, rngs=nnx.Rngs(0)))
    weights, structure = jax.tree.flatten(nets)

    def everything(weights, xs):
        cell, stack = jax.tree.unflatten(structure, weights)
        return hw.unroll(cell, xs)[1], stack(xs), hw.gradient_flow(cell, xs).log10_norm

    assert jax.export.export(jax.jit(everything), platforms=("cuda", "tpu"))(weights, normal(5, 3)).platforms == (
        "cuda",
        "tpu",
    )

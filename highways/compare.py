"""Members side by side, on the same inputs, over seeds."""

import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from highways import devices, records, results
from highways.family.cell import Cell
from highways.family.members import MEMBERS
from highways.probes import arguments, low_rank, memory
from highways.probes.flow import check_options, depth_flow, gradient_flow
from highways.probes.parts import Layout, label
from highways.probes.result import Flow, PrecisionWarning
from highways.probes.setup import precision_name, prepare, working_bytes
from highways.results import Record, Run
from highways.settings import FlowSettings
from highways.subjects import Subject, is_built, named, subjects

Progress = Callable[[int, int, str], None]


class _Request(NamedTuple):
    of: Any
    wrt: Any
    path: str


class _Plan(NamedTuple):
    """`same` maps each flow to record to the one that is measured for it: a single state's h is also its whole."""

    subject: Subject
    layout: Layout
    same: dict[_Request, _Request]


def compare(
    members: Any = MEMBERS, xs: Any = None, *, lengths: Any = None, progress: Progress | None = None, **settings: Any
) -> Run:
    """Measure the gradient flow of several members on the same inputs. `highways flow` is this function.

    Args:
      members: a list, or a mapping from labels. Each is a name from `MEMBERS`, a subclass of `Cell`, a
        `factory(in_features, hidden_features, *, rngs)`, "file.py:factory", or a model that is already built,
        whose layers and directions are measured once each. Seed s builds with `nnx.Rngs(s)`.
      xs: (sequences, T, features) or (T, features). By default standard-normal noise.
      lengths: (sequences,).
      progress: called with the models done, their total, and the name of the latest.
      **settings: those of `highways.settings.FlowSettings`, such as seeds=10, hidden=64 or sweep={"gain": [1, 2]}.

    Warns:
      PrecisionWarning: if a value is not resolved. `run.notes` says where and why.
    """
    if "dtype" in settings:
        settings["dtype"] = precision_name(settings["dtype"])
    chosen, notes = named(members), list[str]()
    xs, lengths, full = _inputs(xs, lengths, _filled_in(FlowSettings.of(settings), chosen, xs is None), chosen)
    plans = _plans(subjects(chosen, xs, lengths, full, notes), full, notes)
    needs = [_require_memory(plan, len(plans), full) for plan in plans]

    # Compiling takes one core, so a second model compiles meanwhile.
    alone = jax.device_count() > 1 or max(needs) > 2**29 or any(_is_wide(plan, full) for plan in plans)
    pool, measured = ThreadPoolExecutor(1 if alone else min(os.cpu_count() or 1, 4)), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PrecisionWarning)
        try:
            pending = [pool.submit(_measure, plan, full) for plan in plans]
            for done, (plan, future) in enumerate(zip(plans, pending, strict=True), start=1):
                measured += future.result()
                if progress:
                    progress(done, len(plans), f"{measured[-1].title} through {plan.subject.axis}")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    if doubts := records.doubts(measured, full.dtype):
        more = f" run.notes has {len(doubts) - 1} more." if len(doubts) > 1 else ""
        warnings.warn(doubts[0] + more, PrecisionWarning, stacklevel=2)
    summary = [record.labels | record.summary for record in measured if record.kind == "flow"]
    seeds = max((list(plan.subject.seeds) for plan in plans), key=len)
    stored = results.plain({"members": list(chosen), **full.record()})
    return Run("flow", stored, seeds, measured, summary, list(dict.fromkeys(notes)) + doubts, results.environment(jax.devices()))


def _filled_in(settings: FlowSettings, members: Mapping[str, Any], noise: bool) -> FlowSettings:
    check_options(settings.norm, settings.method, "total", settings.probes)
    if not isinstance(settings.options, Mapping) or not isinstance(settings.sweep, Mapping):
        raise TypeError("options and sweep are mappings, such as options={'gain': 2} or sweep={'gain': [1, 2]}.")
    if len(settings.sweep) > 1 or any(isinstance(v, str) or not len(np.atleast_1d(np.array(v, object))) or np.isscalar(v) for v in settings.sweep.values()):
        raise ValueError(f"sweep takes one option with a list of values, but is {dict(settings.sweep)}.")
    biased = settings.options.keys() & {"keep_bias", "write_bias", "chrono"}
    if (settings.sweep and settings.variants) or (biased and "long-memory" in (settings.variants or ())):
        raise ValueError("A sweep, or options that set a gate's bias, take the place of the variants. Give one or the other.")
    built = all(map(is_built, members.values()))
    axes = settings.axes or (("time", "depth") if noise and not built else ("time",))
    return replace(
        settings,
        axes=tuple(sorted(axes, reverse=True)),
        variants=settings.variants or (("default",) if biased or built or settings.sweep else ("default", "long-memory")),
        seeds=1 if built else settings.seeds,
        of=settings.wrt if settings.of is None else settings.of,
        wrt=settings.of if settings.wrt is None else settings.wrt,
    )


def _inputs(xs: Any, lengths: Any, settings: FlowSettings, members: Mapping[str, Any]) -> tuple[Any, Any, FlowSettings]:
    """The inputs as (sequences, T, features) in the measurement's dtype, and the settings that describe them."""
    widths = [getattr(getattr(m, "cells", [m])[0], "in_features", None) for m in members.values() if is_built(m)]
    if xs is None:
        shape = (settings.sequences or 8, settings.length or 1000, next(filter(None, widths), settings.features))
        memory.require(12.0 * np.prod(shape, dtype=float), f"Noise of shape {shape}", "Use fewer sequences or steps.")
        xs = np.random.default_rng(settings.seed).standard_normal(shape, np.float32)
    xs = np.asarray(arguments.as_array("xs", xs))
    if xs.ndim not in (2, 3) or not xs.size or xs.dtype.kind == "c":
        raise ValueError(
            "The inputs must be real, not empty, and of shape (sequences, T, features) or (T, features), "
            f"but are {xs.dtype} of shape {xs.shape}."
        )
    if xs.ndim == 2:
        xs, lengths = xs[None], None if lengths is None else np.ravel(lengths)
    if lengths is not None:
        lengths = arguments.check_lengths(lengths, xs.shape[:1], xs.shape[1])
    for name, wanted, size in (("sequences", settings.sequences, len(xs)), ("length", settings.length, xs.shape[1])):
        arguments.check_count(name, wanted or size, 1, size, why=", which is all that the inputs have")
    for width in filter(None, widths):
        if width != xs.shape[-1]:
            raise ValueError(f"The model reads {width} features, but the inputs have {xs.shape[-1]}: their shape is {xs.shape}.")

    with np.errstate(over="ignore"):
        xs = xs[: settings.sequences, : settings.length].astype(settings.dtype)
    if lengths is not None:
        lengths = np.minimum(lengths[: len(xs)], xs.shape[1])
        if not lengths.any():
            raise ValueError("Every sequence has length 0, so there is nothing to measure.")
        xs[np.arange(xs.shape[1]) >= lengths[:, None]] = 0
    arguments.check_finite("xs", xs)
    return xs, lengths, replace(settings, sequences=len(xs), length=xs.shape[1], features=xs.shape[2])


def _plans(found: list[Subject], settings: FlowSettings, notes: list[str]) -> list[_Plan]:
    plans, refusal = [], ValueError("Nothing is left to measure. " + " ".join(notes))
    for subject in found:
        layout = _layout(subject, settings.dtype)
        blocks = [("h", "h"), (None, None)] if settings.of is None else [(settings.of, settings.wrt)]
        measured: dict[Any, _Request] = {}
        same = {}
        if layout.follows_rule and "paths" in settings.why:
            blocks.append((layout.leaves[0].name, layout.leaves[0].name))
        for of, wrt in blocks:
            try:
                key = layout.block("of", of), layout.block("wrt", wrt)
            except ValueError as error:
                if settings.of is None:
                    continue
                notes.append(f"{subject.labels['member']} is left out: it has no block {of}→{wrt}.")
                refusal = error
                break
            request = _Request(of, wrt, "total")
            same[request] = measured.setdefault(key, request)
        else:
            paths = ("highway", "detour") if "paths" in settings.why else ("highway",)
            same |= {(request := _Request(None, None, path)): request for path in paths if layout.follows_rule}
            plans.append(_Plan(subject, layout, same))
    if not plans:
        raise refusal
    for why in sorted({"paths", "time-scales"} & set(settings.why)):
        lacking = [plan.subject.labels["member"] for plan in plans if not plan.layout.follows_rule]
        if len(lacking) == len(plans):
            raise ValueError(f"{why} needs the keep gate of a step that follows the rule, and {lacking[0]} is no highways.Cell.")
        notes += [f"{member} does not follow the rule, so it has no {why}." for member in lacking]
    if "lyapunov" in settings.why:
        size, steps = min(plan.layout.size() for plan in plans), len(records.longest(found[0].xs, found[0].lengths))
        arguments.check_count("exponents", settings.exponents or 1, 1, size, why=", the dimensions of the state")
        arguments.check_count("warmup", settings.warmup or 0, 0, steps - 1, why=", which leaves a step to count")
    return plans


def _layout(subject: Subject, dtype: str) -> Layout:
    def survey(model: Any) -> Layout:
        batch = arguments.through_either(model, subject.xs[:1, :1] if subject.axis == "time" else subject.xs, *[None] * 4)
        with prepare(model, batch, dtype) as setup:
            return setup.layout

    if not isinstance(subject.sample, nnx.Module):
        return survey(subject.sample)
    graph, weights = nnx.split(subject.sample)
    with jax.enable_x64(dtype == "float64"):
        return jax.eval_shape(lambda weights: survey(nnx.merge(graph, weights)), weights)


def _rows(plan: _Plan, settings: FlowSettings) -> int:
    if settings.method == "sketch":
        return settings.probes
    return max(plan.layout.size(plan.layout.block("of", request.of)) for request in plan.same if request.path == "total")


def _is_wide(plan: _Plan, settings: FlowSettings) -> bool:
    """A wide model fills a CPU alone, and outside `jit` its sweep can drop rank."""
    one_cpu = jax.device_count() == 1 and jax.default_backend() == "cpu"
    return one_cpu and settings.method == "auto" and _rows(plan, settings) >= 2 * low_rank.FEWEST_WORTHWHILE


def _sweep_bytes(plan: _Plan, settings: FlowSettings) -> float:
    steps = plan.subject.xs.shape[1] if plan.subject.axis == "time" else settings.depth
    return working_bytes(plan.layout.size(), _rows(plan, settings), steps, np.dtype(settings.dtype).itemsize)


def _require_memory(plan: _Plan, plans: int, settings: FlowSettings) -> float:
    subject = plan.subject
    steps = subject.xs.shape[1] if subject.axis == "time" else settings.depth
    kept = 12.0 * plans * len(plan.same) * len(subject.variants) * len(subject.seeds) * len(subject.xs) * steps
    needed = 4 * subject.weight_bytes + _sweep_bytes(plan, settings) + kept
    sketch = "the method 'sketch', " * (settings.method != "sketch")
    remedy = f"Use {sketch}a smaller hidden, length or depth, or fewer seeds or sequences."
    memory.require(needed, f"Measuring {subject.labels['member']} through {subject.axis}", remedy)
    return needed


def _measure(plan: _Plan, settings: FlowSettings) -> list[Record]:
    subject, seeds = plan.subject, len(plan.subject.seeds)
    models = [build(seed) for build in subject.variants.values() for seed in subject.seeds]
    flows, found = _flows(plan, models, settings), []
    for index, variant in enumerate(subject.variants):
        labels, model = {"member": subject.labels["member"], "variant": variant} | subject.labels, models[index * seeds]
        for request, measured in plan.same.items():
            flow = jax.tree.map(lambda array, at=index * seeds: array[at : at + seeds], flows[measured])
            if request.path == "total":
                flow = replace(flow, of=label(request.of), wrt=label(request.wrt))
            found.append(records.flow_record(flow, labels, records.count_parameters(model)))
        if subject.axis == "time":
            if isinstance(model, Cell) and not index:
                found.append(records.trace_record(model, records.longest(subject.xs, subject.lengths), labels))
            wanted = [why for why in settings.why if why != "paths" and (why != "time-scales" or plan.layout.follows_rule)]
            found += [records.why_record(why, model, subject.xs, subject.lengths, plan.layout, labels, settings) for why in wanted]
    return found


def _flows(plan: _Plan, models: list[Any], settings: FlowSettings) -> dict[_Request, Flow]:
    """Each requested flow, with the models on its first axis."""
    requests = list(dict.fromkeys(plan.same.values()))
    options = {name: getattr(settings, name) for name in ("norm", "method", "probes", "seed", "dtype")}

    def measure(model: Any, inputs: tuple[Any, Any]) -> list[Flow]:
        xs, lengths = inputs
        if plan.subject.axis == "depth":
            return [depth_flow(model, xs, **request._asdict(), **options) for request in requests]
        return [gradient_flow(model, xs, lengths=lengths, **request._asdict(), **options) for request in requests]

    def stack(trees: list[Any]) -> Any:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    inputs = plan.subject.xs, plan.subject.lengths
    if len(models) == 1 or _is_wide(plan, settings) or not _alike(models):
        return dict(zip(requests, stack([measure(model, inputs) for model in models]), strict=True))
    graph, weights = nnx.graphdef(models[0]), stack([nnx.state(model) for model in models])
    together = max(1, int(min(memory.available() / 8, _TOGETHER) / (_sweep_bytes(plan, settings) * len(plan.subject.xs))))
    with jax.enable_x64(settings.dtype == "float64"):
        batched = devices.over_seeds(lambda own, shared: measure(nnx.merge(graph, own), shared), together)
        return dict(zip(requests, devices.gather(batched(devices.spread(weights), inputs), len(models)), strict=True))


def _alike(models: list[Any]) -> bool:
    """Whether the models differ in the values of their weights alone, and hold no random keys."""
    if not all(isinstance(model, nnx.Module) for model in models):
        return False
    forms = [(nnx.graphdef(model), [(np.shape(a), str(a.dtype)) for a in jax.tree.leaves(nnx.state(model))]) for model in models]
    shapes = forms[0][1]
    return bool(shapes) and all(form == forms[0] for form in forms) and not any("key" in dtype for _, dtype in shapes)

_TOGETHER = float(os.environ.get("TOG", 2**28))

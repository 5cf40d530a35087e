"""Run the same work on a device and on a reference, and say how far apart the results are."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ipu_bridge.api.compiling import compile
from ipu_bridge.autodiff.optimizers import LAMB, SGD, Adam, AdamW, Optimizer, RMSprop
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.options import DEFAULT_TIMEOUT, Options
from ipu_bridge.base.tensors import IArray
from ipu_bridge.errors import Error
from ipu_bridge.inspection.errors import relative_error
from ipu_bridge.runtime import devices
from ipu_bridge.runtime.loading import load_variant
from ipu_bridge.runtime.runner import open_session
from ipu_bridge.selftest import graphs, stored_operators
from ipu_bridge.selftest.cases import FAMILIES, Case, spread
from ipu_bridge.training.trainer import Trainer

# As a share of a tensor's largest value. Devices may sum in another order.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
SIMULATOR: Mapping[str, Any] = {"device": "simulator"}
_OPTIMIZERS: Mapping[str, Optimizer] = {
    "SGD": SGD(0.5),
    "SGD, clipped": SGD(0.5, weight_decay=0.1, max_grad_norm=0.05),
    "momentum, clipped": SGD(0.5, momentum=0.9, weight_decay=0.1, max_grad_norm=0.05),
    "Nesterov": SGD(0.2, momentum=0.9, nesterov=True),
    "Adam, clipped": Adam(0.01, epsilon=1e-3, weight_decay=0.1, max_grad_norm=0.05),
    "AdamW": AdamW(0.01, epsilon=1e-3),
    "LAMB, clipped": LAMB(0.01, epsilon=1e-3, max_weight_norm=2, max_grad_norm=0.05),
    "RMSprop": RMSprop(0.01, 0.9, 1e-2, momentum=0.5, centered=True, weight_decay=0.1),
}
_ROUNDED_UP = 0.75

Tensors = Mapping[str, Array]
Where = Mapping[str, Any]  # the arguments of `compile` that choose a device


@dataclass(frozen=True)
class Result:
    group: str
    name: str
    status: str  # "passed", "failed" or "skipped"
    error: float | None = None
    tolerance: float | None = None
    note: str = ""


def all_checks(where: Where, ipus: int) -> Iterator[Result]:
    """`ipus` is how many the device has."""
    for precision in TOLERANCES:
        for cases in FAMILIES.values():
            yield from _by_case(f"operators, {precision}", cases, _outputs, where, precision)
    yield from _by_case("operators of older files", stored_operators.CASES, _stored, where, "fp32")
    for cases in FAMILIES.values():
        yield from _by_case("gradients", list(filter(_trains, cases)), _gradients, where, "fp32")
    for precision in TOLERANCES:
        for name, optimizer in _OPTIMIZERS.items():
            trained = functools.partial(_trained, optimizer, precision=precision)
            yield _compared(f"optimizers, {precision}", name, trained, where, precision)
    yield _compared("training", "Dropout's rate", _dropout_rate, where, "fp16")
    yield from _training_options(where)
    yield from _across_ipus(where, ipus)
    yield _overlapped(where)
    for precision in TOLERANCES:
        streamed = functools.partial(_streamed, precision)
        yield _compared("state", f"LSTM, {precision}", streamed, where, precision, _fed_by_hand)


def _judged(group: str, name: str, errors: Sequence[float], precision: str) -> Result:
    error, tolerance = max(errors), TOLERANCES[precision]
    status = "passed" if error <= tolerance else "failed"
    if not np.isfinite(error):  # JSON has no number for it
        return Result(
            group, name, status, None, tolerance, "a shape differs, or a value is not finite"
        )
    return Result(group, name, status, error, tolerance)


def _compared(
    group: str,
    name: str,
    work: Callable[[Where], Tensors],
    where: Where,
    precision: str,
    reference: Callable[[], Tensors] | None = None,
) -> Result:
    try:
        got, expected = work(where), reference() if reference else work(SIMULATOR)
    except Error as error:
        return Result(group, name, "failed", note=str(error))
    return _judged(group, name, [relative_error(got[n], expected[n]) for n in expected], precision)


def _by_case(
    group: str,
    cases: Sequence[Case],
    work: Callable[[Sequence[Case], Where, str], list[Tensors]],
    where: Where,
    precision: str,
) -> Iterator[Result]:
    """`work` gives the device's tensors, and then those of each reference."""
    try:
        got, *references = work(cases, where, precision) if cases else [{}]
    except Error as error:
        if len(cases) == 1:
            yield Result(group, cases[0].label, "failed", note=str(error))
            return
        for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]):  # to find the culprit
            yield from _by_case(group, half, work, where, precision)
        return
    for number, case in enumerate(cases):
        own = [name for name in got if graphs.owner(name) == number]
        errors = [
            relative_error(got[name], tensors[name]) for tensors in references for name in own
        ]
        yield _judged(group, case.label, errors, precision)


def _run(model: onnx.ModelProto, feeds: Tensors, where: Where, **options: Any) -> Tensors:
    with compile(model, **where, **options) as compiled:
        return compiled.run(feeds)


def _outputs(cases: Sequence[Case], where: Where, precision: str) -> list[Tensors]:
    model, feeds = graphs.side_by_side(cases)
    found = [_run(model, feeds, each, precision=precision) for each in (where, SIMULATOR)]
    return [*found, graphs.by_onnx_runtime(model, feeds)]


def _stored(cases: Sequence[Case], where: Where, precision: str) -> list[Tensors]:
    variant, feeds = stored_operators.as_they_are(cases, where.get("target", Options.target))
    names, found = [spec.name for spec in variant.signature.outputs], list[Tensors]()
    for each in (where, SIMULATOR):
        device = devices.choose(each["device"], each.get("timeout", DEFAULT_TIMEOUT))
        with contextlib.closing(open_session(device, {})) as session:
            results = load_variant(session, variant)(list(map(IArray, feeds.values())))
        found.append(dict(zip(names, results, strict=True)))
    return found


def _trains(case: Case) -> bool:
    """Whether it has both a float operand and a float result."""
    model, feeds = graphs.side_by_side([case])
    sides = (feeds, graphs.by_onnx_runtime(model, feeds))
    return all(any(x.dtype == F32 for x in side.values()) for side in sides)


def _gradients(cases: Sequence[Case], where: Where, precision: str) -> list[Tensors]:
    model, feeds = graphs.with_loss(cases)
    return [
        _changes(model, SGD(1.0), [(feeds, None)], each, loss="output")
        for each in (where, SIMULATOR)
    ]


def _changes(
    model: onnx.ModelProto,
    optimizer: Optimizer,
    batches: Sequence[tuple[Any, Any]],
    where: Where,
    **options: Any,
) -> Tensors:
    """How far training moves each weight."""
    with Trainer(model, optimizer=optimizer, **where, **options) as trainer:
        before = trainer.weights
        for inputs, labels in batches:
            trainer.step(inputs, labels)
        return {name: weight - before[name] for name, weight in trainer.weights.items()}


def _trained(optimizer: Optimizer, where: Where, **options: Any) -> Tensors:
    """Three steps. The simulator takes each batch whole, so that splitting is checked too."""
    batches = [(spread(16, 8, seed=step), spread(16, 8, seed=step + 9) / 2) for step in range(3)]
    if where is SIMULATOR:
        options = {"precision": options.get("precision", "fp32")}
    else:
        options = {"gradient_accumulation": 4, **options}
    return _changes(graphs.perceptron(8, 2), optimizer, batches, where, loss="mse", **options)


def _dropout_rate(where: Where) -> Tensors:
    """Each device draws its own masks, so only the share that is kept can be compared."""
    ones = np.ones(2**18, F32)
    text = f"(float[{ones.size}] x) => (y) {{ p = Mul(x, w) y = Dropout(p, ratio) }}"
    model = graphs.parsed(text, w=ones, ratio=np.array(0.25, F32))
    change = _changes(model, SGD(ones.size), [(ones, None)], where, loss="output")["w"]
    return {"kept": np.asarray(np.mean(change != 0)), "scale": np.asarray(change.min())}


def _training_options(where: Where) -> Iterator[Result]:
    offloaded = functools.partial(_trained, _OPTIMIZERS["AdamW"], offload_optimizer_state=True)
    yield _compared("training", "optimizer state off the chip", offloaded, where, "fp32")
    yield _compared("training", "several updates in a call", _several_updates, where, "fp32")
    if where["device"] == "ipu_model":
        yield Result("training", "stochastic rounding", "skipped", note="the IPU Model has none")
    else:
        expected = {"rounded up": np.array(_ROUNDED_UP)}
        yield _compared(
            "training", "stochastic rounding", _share_rounded_up, where, "fp16", expected.copy
        )


def _several_updates(where: Where) -> Tensors:
    """With the outputs and a gradient of every micro-batch, whose order is then checked too."""
    model = graphs.perceptron(8, 2)
    options = {"batches_per_step": 3, "gradient_accumulation": 2, "loss_scale": 8, **where}
    options |= {"keep_outputs": True, "keep_gradients": model.graph.initializer[0].name}
    with Trainer(model, loss="mse", optimizer=_OPTIMIZERS["AdamW"], **options) as trainer:
        loss = trainer.step(spread(24, 8), spread(24, 8, seed=1) / 2)
        gradients = {f"gradient of {name}": x for name, x in trainer.gradients.items()}
        return {"loss": np.array(loss), **trainer.outputs, **gradients, **trainer.weights}


def _share_rounded_up(where: Where) -> Tensors:
    """Of weights that lie a known share of the way from 1 to the next half."""
    weights = np.full((1024, 1024), 1 + _ROUNDED_UP * 2**-10, F32)
    model = graphs.parsed("(float[1024, 1024] x) => (y) { y = MatMul(x, w) }", w=weights)
    options = {"precision": "fp16", "stochastic_rounding": True, "keep_outputs": True, **where}
    with Trainer(model, loss="mse", optimizer=SGD(0.1), **options) as trainer:
        trainer.step(np.eye(1024, dtype=F32), weights)
        return {"rounded up": np.asarray(np.mean(trainer.outputs["y"] > 1))}


def _across_ipus(where: Where, ipus: int) -> Iterator[Result]:
    placements: dict[str, dict[str, Any]] = {
        "sharded": {"split_at": "layer1", "pipelining": False},
        "pipelined": {"split_at": "layer1"},
        "replicated": {"replicas": 2},
    }
    model, feeds = graphs.perceptron(8, 2), {"x0": spread(16, 8)}
    expected = functools.partial(graphs.by_onnx_runtime, model, feeds)
    for name, options in placements.items():
        if ipus < 2:
            yield Result("several IPUs", name, "skipped", note="it needs two IPUs")
            continue
        inferred = functools.partial(_run, model, feeds, batches_per_step=4, **options)
        yield _compared("several IPUs", f"{name} inference", inferred, where, "fp32", expected)
        trained = functools.partial(_trained, _OPTIMIZERS["Adam, clipped"], **options)
        yield _compared("several IPUs", f"{name} training", trained, where, "fp32")


def _overlapped(where: Where) -> Result:
    """Its transfers take longer than its layers, so the planner gives it I/O tiles."""
    model, feeds = graphs.perceptron(256, 2), {"x0": spread(8 * 256, 256)}
    inferred = functools.partial(_run, model, feeds, batches_per_step=8)
    expected = functools.partial(graphs.by_onnx_runtime, model, feeds)
    return _compared("transfers", "overlapped", inferred, where, "fp32", expected)


def _stream() -> tuple[onnx.ModelProto, list[Array]]:
    model = graphs.parsed(
        """(float[5, 2, 3] x, float[1, 2, 4] h, float[1, 2, 4] c) => (y, h_next, c_next) {
        y, h_next, c_next = LSTM<hidden_size = 4>(x, w, r, , , h, c) }""",
        w=spread(1, 16, 3) / 4,
        r=spread(1, 16, 4) / 4,
    )
    return model, [spread(5, 2, 3, seed=step) for step in range(3)]


def _streamed(precision: str, where: Where) -> Tensors:
    source, chunks = _stream()
    with compile(
        source, state={"h": "h_next", "c": "c_next"}, precision=precision, **where
    ) as model:
        model(chunks[-1])
        model.reset_state()
        return {"y": np.stack(list(map(model, chunks))), **model.read_state()}


def _fed_by_hand() -> Tensors:
    (source, chunks), outputs = _stream(), []
    h = c = np.zeros((1, 2, 4), F32)
    for x in chunks:
        y, h, c = graphs.by_onnx_runtime(source, {"x": x, "h": h, "c": c}).values()
        outputs.append(y)
    return {"y": np.stack(outputs), "h": h, "c": c}

"""`Trainer`: the public face of training."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import onnx_ir as ir
from tqdm import tqdm

from ipu_bridge._native import IArray
from ipu_bridge.autodiff.losses import CROSS_ENTROPY, LOSSES, Loss
from ipu_bridge.autodiff.optimizers import Optimizer
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.base.options import (
    DEFAULT_TIMEOUT,
    Options,
    count,
    flag,
    names,
    number,
    one_of,
    whole,
)
from ipu_bridge.compilation import Compilation
from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.frontends import reading
from ipu_bridge.planner.report import Report
from ipu_bridge.runtime import devices, sdk
from ipu_bridge.training.batches import model_inputs, split_batch
from ipu_bridge.training.engine import Engine
from ipu_bridge.training.graphs import Recipe
from ipu_bridge.training.processes import processes
from ipu_bridge.training.sources import FileSource, LayerSource, with_weights

_HALF_LOSS_SCALE = 256.0
_HALF = ir.DataType.FLOAT16
_END = object()
_log = logging.getLogger("ipu_bridge")
_Rows = TypeVar("_Rows", bound=Sequence[Any] | Array)


class Trainer(reading.Provider):
    """Trains a copy of a model's weights. `ipu_bridge.compile(trainer)` gives the trained model.

    Args:
        source: an ONNX or Paddle model, as for `compile`, or a `paddle.nn.Layer`.
        loss: "cross_entropy" (of logits), "mse", "l1", "binary_cross_entropy" or
            "binary_cross_entropy_with_logits", on the first output; "output", if that is the loss
            already; or the name of a tensor of the model that is.
        optimizer: an `SGD`, `Adam` or `AdamW`.
        ignore_index: the label that "cross_entropy" leaves out.
        frozen: names, or patterns with *, of weights and statistics that stay as they are.
        gradient_accumulation: micro-batches that one step takes, joined along axis 0.
        loss_scale: keeps small gradients from vanishing; by default 256 in half precision.
        recompute: on an IPU, trade time for memory by computing activations twice.
        seed: of Dropout.

    The other arguments are those of `compile`.
    """

    def __init__(
        self,
        source: Any,
        *,
        loss: str,
        optimizer: Optimizer,
        ignore_index: int = -100,
        frozen: str | Iterable[str] | None = None,
        gradient_accumulation: int = 1,
        loss_scale: float | None = None,
        recompute: bool = False,
        seed: int = 0,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        example_inputs: Any = None,
        constant_inputs: Mapping[str, Any] | None = None,
        outputs: str | Sequence[str] | None = None,
        precision: str = "fp32",
        keep_fp32: str | Iterable[str] | None = None,
        device: str = "auto",
        target: str = "mk2",
        num_ipus: int | str = "auto",
        split_at: str | Sequence[str] | None = None,
        replicas: int = 1,
        pipelining: bool = True,
        partials: str = "float",
        available_memory_proportion: float = Options.available_memory_proportion,
        timeout: float = DEFAULT_TIMEOUT,
        cache_dir: StrPath | None = None,
    ) -> None:
        options = Options.among(locals())
        one_of("precision", precision, ("fp32", "fp16"))
        if not isinstance(optimizer, Optimizer) or not isinstance(loss, str):
            raise OptionError(
                f"optimizer must be our SGD, Adam or AdamW, and loss a name such as {LOSSES}."
            )
        scale = _HALF_LOSS_SCALE if precision == "fp16" else 1
        self._recipe = Recipe(
            Loss(loss, whole("ignore_index", ignore_index, -(2**31), 2**31 - 1)),
            optimizer,
            count("gradient_accumulation", gradient_accumulation),
            number("loss_scale", scale if loss_scale is None else loss_scale, 2**-24, 2**24),
            flag("recompute", recompute),
        )
        self.device = devices.choose(device, timeout, cache_dir)
        self.device.check_target(target)
        if launch := sdk.poprun():
            options = replace(options, replicas=launch.local_replicas)
        if reading.is_paddle_layer(source):
            self._source: FileSource | LayerSource = LayerSource(
                source, options.outputs, example_inputs, input_shapes
            )
            example_inputs = input_shapes = None
        elif reading.is_live(source):
            raise OptionError(f"Export the {type(source).__name__} to ONNX to train it.")
        else:
            self._source = FileSource(source, options.outputs)
        graph = self._source.model.graph
        if loss_scale is None and any(v.dtype == _HALF for v in graph.initializers.values()):
            self._recipe = replace(self._recipe, loss_scale=_HALF_LOSS_SCALE)
        if loss not in LOSSES and loss in {value.name for node in graph for value in node.outputs}:
            options = replace(options, outputs=(loss,))
        elif loss not in (*LOSSES, "output"):
            raise OptionError(
                f"loss must be one of {(*LOSSES, 'output')}, or a tensor's name; got {loss!r}."
            )
        compilation = Compilation(
            self._source.model, options, input_shapes, example_inputs, constant_inputs
        )
        self._engine = Engine(
            self._source,
            compilation,
            self._recipe,
            self.device,
            names("frozen", frozen),
            whole("seed", seed, 0, 2**64),
        )
        if self._engine.shapes is not None:
            self._engine.graph(self._engine.shapes, training=True)
        self.device.announce()

    @property
    def steps(self) -> int:
        """The updates so far."""
        return self._engine.counters.steps

    @property
    def weights(self) -> dict[str, Array]:
        """Copies of the trained weights and BatchNorm statistics, by the source's names."""
        return {name: tensors[0].copy() for name, tensors in self._engine.state().tensors.items()}

    @property
    def rank(self) -> int:
        """This process's number among `world_size` that train together."""
        return processes().rank

    @property
    def world_size(self) -> int:
        return processes().size

    def shard(self, rows: _Rows) -> _Rows:
        """This process's share of an array or list. Shares are equal, so a few rows may be left."""
        if isinstance(rows, Mapping) or not (isinstance(rows, Sequence) or np.ndim(rows)):
            raise InputError(f"shard takes an array or a list; got {type(rows).__name__}.")
        return rows[self.rank : len(rows) - len(rows) % self.world_size : self.world_size]  # type: ignore[return-value]

    def step(self, inputs: Any, labels: Any = None) -> float:
        """Update the weights once, and return the mean loss before that.

        `inputs` is a tensor, a tuple in the model's order, or a dict by name.
        """
        engine = self._engine
        arrays = model_inputs(engine.specs, inputs)
        shapes = engine.micro_batch(arrays, engine.count)
        arrays += map(IArray, engine.labels(labels, shapes, True, engine.count))
        return engine.run(arrays, shapes, training=True)

    def evaluate(self, inputs: Any, labels: Any = None) -> float:
        """The mean loss in inference mode, on this process's data. Nothing changes."""
        engine, loss = self._engine, self._recipe.loss
        arrays = model_inputs(engine.specs, inputs)
        # Axis 0 may be time, so it is cut into micro-batches only if it is known to be the batch.
        pairs = list(zip((x.shape() for x in arrays), engine.shapes or (), strict=False))
        multiples = {a[0] / b[0] if a and b and a[1:] == b[1:] else 1 for a, b in pairs}
        parts = int(max(multiples)) if len(multiples) == 1 and max(multiples) % 1 == 0 else 1
        if engine.count == 1 and not any(
            isinstance((s.shape or "?")[0], int) for s in engine.specs
        ):
            parts = 1
        shapes = engine.micro_batch(arrays, parts := max(parts, 1))
        tensors = [*(x.numpy() for x in arrays), *engine.labels(labels, shapes, False, parts)]
        losses, shares = [], []
        for part in zip(*(np.split(x, parts) if parts > 1 else [x] for x in tensors), strict=True):
            losses.append(engine.run(list(map(IArray, part)), shapes, training=False))
            shares.append(
                (part[-1] != loss.ignore_index).sum() if loss.name == CROSS_ENTROPY else 1
            )
        return float(np.average(losses, weights=shares)) if any(shares) else 0.0

    def fit(
        self,
        batches: Iterable[Any],
        epochs: int = 1,
        *,
        checkpoint: StrPath | None = None,
        checkpoint_every: int = 100,
        progress: bool = True,
    ) -> list[float]:
        """Take a step for each batch, `(inputs..., labels)` or a dict, and return their losses.

        With `checkpoint`, the state is saved there every so many batches and at the end. If that
        file exists the run resumes from it, passing over the batches that it had seen.
        """
        count("checkpoint_every", checkpoint_every, 2**62)
        count("epochs", epochs)
        if not isinstance(batches, Iterable) or (epochs > 1 and isinstance(batches, Iterator)):
            raise OptionError(
                "batches must be an iterable, and for several epochs not an iterator."
            )
        resumed = checkpoint is not None and self.load_checkpoint(checkpoint, missing_ok=True)
        state, losses = self._engine.counters, []
        state.batches_seen = done = state.batches_seen if resumed else 0
        every = itertools.chain.from_iterable(_in_step(batches) for _ in range(epochs))
        shown = flag("progress", progress) and self.rank == 0
        with tqdm(
            total=_length(batches, epochs), initial=done, unit="batch", disable=not shown
        ) as bar:
            for batch in itertools.islice(every, done, None):
                inputs, labels = split_batch(batch, self._recipe.loss)
                if processes().all(self._is_usable(inputs)):
                    losses.append(self.step(inputs, labels))
                    bar.set_postfix_str(f"loss {losses[-1]:.4g}", refresh=False)
                state.batches_seen += 1
                bar.update()
                if checkpoint is not None and state.batches_seen % checkpoint_every == 0:
                    self.save_checkpoint(checkpoint)
        if done and state.batches_seen == done:
            _log.warning("Nothing was trained: %s has seen %d batches already.", checkpoint, done)
        if checkpoint is not None:
            self.save_checkpoint(checkpoint)
        return losses

    def _is_usable(self, inputs: Any) -> bool:
        """An epoch's last batch is often short, and the model may have no shape for it."""
        engine = self._engine
        arrays = model_inputs(engine.specs, inputs)
        try:
            engine.micro_batch(arrays, engine.count)
        except InputError:
            pairs = zip((x.shape() for x in arrays), engine.shapes or (), strict=False)
            if not (
                self.steps
                and all(a and a[1:] == b[1:] and a[0] < b[0] * engine.count for a, b in pairs)
            ):
                raise
            _log.warning("Skipped a short batch of %d rows, which fits no shape.", arrays[0].dim(0))
            return False
        return True

    def save_checkpoint(self, path: StrPath) -> None:
        """Weights, optimizer state and step count, written atomically by the first process."""
        if self.rank == 0:
            self._engine.state().save(path)

    def load_checkpoint(self, path: StrPath, *, missing_ok: bool = False) -> bool:
        """Every process must call this; the first reads the file. Returns whether there was one."""
        own, file = self._engine.counters, as_path(path)
        state = processes().from_first(
            lambda: own.from_file(file) if file.exists() or not missing_ok else None
        )
        if state is not None:
            self._engine.restore(state)
        return state is not None

    def write_back(self, layer: Any = None) -> None:
        """Copy the trained weights into the Paddle layer: by default, the source."""
        self._source.write_back(layer, self.weights)

    def export_onnx(self, path: StrPath) -> None:
        """Write the source model with its trained weights, as standard ONNX."""
        export_onnx(self._provide(None, None), path)

    def export_training_onnx(self, path: StrPath) -> None:
        """Write the lowered graph, ending in "loss", for a stock `popart.TrainingSession`."""
        export_onnx(with_weights(self._executable().model, self.weights), path)

    def report(self) -> Report:
        """Estimated memory and speed of a training step on the target."""
        return self._executable().report

    def close(self) -> None:
        """Release the IPUs. The weights can still be read and saved."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _own_examples(self) -> Any:
        return self._source.examples

    def _provide(self, example_inputs: Any, input_shapes: Any) -> ir.Model:
        return with_weights(
            self._source.graph_for(example_inputs, input_shapes, False), self.weights
        )

    def _executable(self) -> Executable:
        if self._engine.shapes is None:
            raise OptionError("The inputs have free dimensions. Give input_shapes, or take a step.")
        return self._engine.graph(self._engine.shapes, training=True).executable


def _in_step(batches: Iterable[Any]) -> Iterator[Any]:
    """An epoch ends for all processes when it ends for one."""
    iterator = iter(batches)
    while processes().all((batch := next(iterator, _END)) is not _END):
        yield batch


def _length(batches: Iterable[Any], epochs: int) -> int | None:
    try:
        return len(batches) * epochs if isinstance(batches, Sized) else None
    except (TypeError, ValueError):  # a loader over a stream has the method, but no length
        return None

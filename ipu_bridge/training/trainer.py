"""`Trainer`: the public face of training."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from ipu_bridge.autodiff.losses import CROSS_ENTROPY, LOSSES, Loss
from ipu_bridge.autodiff.recipe import Recipe
from ipu_bridge.base.checks import count, flag, names, number, one_of, whole
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath
from ipu_bridge.base.options import DEFAULT_TIMEOUT, options_for, with_option_keywords
from ipu_bridge.base.tensors import IArray
from ipu_bridge.compiler.request import make_request
from ipu_bridge.errors import (
    DeviceError,
    InputError,
    NotCopyable,
    OptionError,
    reporting_host_faults,
)
from ipu_bridge.executable.executable import (
    EVALUATE,
    TRAIN,
    Variant,
    buffer_variable,
    weight_variable,
)
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.executable.popart_model import popart_model
from ipu_bridge.frontends.derived import WithWeights
from ipu_bridge.frontends.live import is_torch_model
from ipu_bridge.frontends.paddle.static_program import with_results
from ipu_bridge.frontends.reading import open_source
from ipu_bridge.frontends.source import Provider, Source
from ipu_bridge.interface.signature import Shapes
from ipu_bridge.lowering.specialize import chosen_outputs
from ipu_bridge.planner.report import Report
from ipu_bridge.runtime import devices
from ipu_bridge.runtime.popart import sdk
from ipu_bridge.runtime.processes import processes
from ipu_bridge.runtime.runner import Runner
from ipu_bridge.training import fitting
from ipu_bridge.training.batches import (
    inputs_and_labels,
    loss_inputs,
    model_inputs,
    split_batch,
    warn_of_class_axis,
    warn_of_padded_loss,
)
from ipu_bridge.training.buffers import Buffers
from ipu_bridge.training.kept import Kept
from ipu_bridge.training.module_changes import ModuleChanges
from ipu_bridge.training.preparing import default_loss_scale, ending_at_loss, make_runners
from ipu_bridge.training.scheduling import Scheduling
from ipu_bridge.training.selection import select
from ipu_bridge.training.torch_optimizer import TorchGroups, groups_of
from ipu_bridge.training.variables import Variables

_log = logging.getLogger("ipu_bridge")
_Rows = TypeVar("_Rows", bound=Sequence[Any] | Array)


class Trainer(Provider):
    """Trains a copy of a model's weights. `ipu_bridge.compile(trainer)` gives the trained model."""

    @with_option_keywords(
        without=("optimize", "tolerance", "batch_size", "state", "host_fallback", "weights")
    )
    @reporting_host_faults
    def __init__(
        self,
        source: Any,
        *,
        loss: str,
        optimizer: Any,
        scheduler: Any = None,
        max_grad_norm: float | None = None,
        ignore_index: int = -100,
        frozen: str | Iterable[str] | None = None,
        gradient_accumulation: int = 1,
        loss_scale: float | None = None,
        recompute: bool = False,
        stochastic_rounding: bool = False,
        offload_optimizer_state: bool = False,
        keep_outputs: bool = False,
        keep_gradients: str | Iterable[str] | None = None,
        seed: int = 0,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        example_inputs: Any = None,
        constant_inputs: Mapping[str, Any] | None = None,
        device: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        cache_dir: StrPath | None = None,
        dump: StrPath | None = None,
        **options: Any,
    ) -> None:
        """The arguments that are not described here are those of `compile`.

        Args:
            source: an ONNX or Paddle model, as for `compile`, a `paddle.nn.Layer` or a
                `torch.nn.Module`.
            loss: "cross_entropy" (of logits), "mse", "l1", "binary_cross_entropy" or
                "binary_cross_entropy_with_logits", on the first output; "output", if that is the
                loss already; or the name of a tensor of the model that is.
            optimizer: an `SGD`, `Adam`, `AdamW`, `RMSprop` or `LAMB`; or one of torch's first
                four, made for the module's parameters.
            scheduler: a torch scheduler of that optimizer, which is stepped after each update.
            max_grad_norm: limits the norm of all gradients together, as `clip_grad_norm_` does.
            ignore_index: the label that "cross_entropy" leaves out.
            frozen: names, or patterns with *, of weights and statistics that stay as they are.
            gradient_accumulation: micro-batches that one step takes, joined along axis 0.
            loss_scale: keeps small gradients from vanishing; by default 256 in half precision.
            recompute: on an IPU, trade time for memory by computing activations twice.
            stochastic_rounding: round to half precision at random, so that the errors cancel.
            offload_optimizer_state: keep the moments off the chip, to trade time for memory.
            keep_outputs: leave the model's outputs in `outputs` after each step.
            keep_gradients: names of weights whose gradients each step leaves in `gradients`.
            seed: of Dropout and of stochastic rounding.
        """
        source, options = with_results(source, options)
        if (weights := options.pop("weights", "float")) != "float":
            raise OptionError(
                f"weights={weights!r} cannot be trained: updates are finer than its levels. "
                f"Train with floats, and then use compile(trainer, weights={weights!r})."
            )
        checked = options_for(Trainer.__init__, options)
        one_of("precision", checked.precision, ("fp32", "fp16"))
        if not isinstance(loss, str):
            raise OptionError(
                f"loss must be a name such as {LOSSES}. For any other loss, compute it in the "
                'model, return it first, and set loss="output".'
            )
        self.device = devices.choose(device, timeout, cache_dir)
        if launch := sdk.poprun():
            checked = replace(checked, replicas=launch.local_replicas)
        self._source = open_source(source, example_inputs, input_shapes, checked.outputs, True)
        accumulation = count("gradient_accumulation", gradient_accumulation)
        buffers = Buffers(self._source, accumulation)
        graph = self._source.graph({}, training=True).graph
        checked = ending_at_loss(
            checked, loss, graph, self._source, flag("keep_outputs", keep_outputs)
        )
        if loss_scale is None:
            loss_scale = default_loss_scale(checked, graph)
        groups = groups_of(optimizer, self._source, checked.batches_per_step, max_grad_norm)
        self._recipe = Recipe(
            Loss(loss, whole("ignore_index", ignore_index, -(2**31), 2**31 - 1)),
            groups,
            accumulation,
            number("loss_scale", loss_scale, 2**-24, 2**24),
            flag("recompute", recompute),
            flag("stochastic_rounding", stochastic_rounding),
            flag("offload_optimizer_state", offload_optimizer_state),
            keep_outputs,
            names("keep_gradients", keep_gradients),
        )
        self._scheduling = Scheduling(scheduler, optimizer, groups.initial_steps)
        self._kept = Kept(self._recipe)
        self._request = make_request(
            self._source, checked, input_shapes, example_inputs, constant_inputs, dump=dump
        )
        first_output = chosen_outputs(graph, checked.outputs)[0]
        if loss == CROSS_ENTROPY and is_torch_model(source):
            warn_of_class_axis(first_output)
        if not self._recipe.loss.has_labels and checked.buckets and not checked.pad_values:
            warn_of_padded_loss(first_output)
        self._selection = select(
            self._source.parameters, graph, first_output, names("frozen", frozen), groups
        )
        self._has_reported_idle = False
        self._shapes = self._request.batching.known_shapes()  # those of the latest step
        runners = functools.partial(
            make_runners, self._source, self._request, self._recipe, self.device
        )
        self._variables = Variables(
            self._selection,
            buffers,
            runners,
            whole("seed", seed, 0, 2**64),
            self._scheduling.resume,
        )
        processes().offer(None)  # or a trainer that was dropped unclosed would keep its IPUs
        if self._shapes is not None:
            self._variant(TRAIN, self._shapes)
        if self.device.kind == "offline":
            if self._shapes is None:
                raise OptionError('device="offline" needs the shapes. Give input_shapes.')
            for entry in (TRAIN, EVALUATE):
                self._runner.step(entry, self._shapes)
        self._module_changes = ModuleChanges(source)
        self.device.announce()

    @property
    def steps(self) -> int:
        """The updates so far."""
        return self._variables.steps

    @property
    @reporting_host_faults
    def weights(self) -> dict[str, Array]:
        """Copies of the trained weights, statistics and buffers, by the source's names."""
        return self._variables.weights()

    @property
    def outputs(self) -> dict[str, Array]:
        """With `keep_outputs`, the latest step's outputs, its micro-batches joined along axis 0."""
        return self._kept.outputs

    @property
    def gradients(self) -> dict[str, Array]:
        """Those of `keep_gradients` in each micro-batch of the latest step, joined along axis 0."""
        return self._kept.gradients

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

    @reporting_host_faults
    def step(self, inputs: Any, labels: Any = None) -> float:
        """Update the weights, `batches_per_step` times, and return the mean loss before that.

        `inputs` is a tensor, a tuple in the model's order, or a dict by name. It may also be a
        whole batch as `fit` takes it, with the labels in it.
        """
        specs, convention = self._runner.entries[TRAIN].batching.inputs, self._source.convention
        inputs, labels = inputs_and_labels(specs, self._recipe.loss, inputs, labels)
        arrays = model_inputs(specs, convention, inputs)
        self._module_changes.warn()
        return self._run(TRAIN, arrays, self._loss_inputs(TRAIN, arrays, labels))

    @reporting_host_faults
    def evaluate(self, inputs: Any, labels: Any = None) -> float:
        """This process's mean loss in inference mode, for arguments as `step` takes them."""
        loss, batching = self._recipe.loss, self._runner.entries[EVALUATE].batching
        inputs, labels = inputs_and_labels(batching.inputs, loss, inputs, labels)
        arrays = model_inputs(batching.inputs, self._source.convention, inputs)
        # Axis 0 may be time, so it is cut into micro-batches only if it is known to be the batch.
        accumulates = self._runner.entries[TRAIN].batching.micro_batches > 1
        has_fixed_rows = not all(spec.has_free_batch or not spec.shape for spec in batching.inputs)
        parts = 1
        if self._shapes and (accumulates or has_fixed_rows):
            parts = batching.micro_batches_in(tuple(map(IArray.shape, arrays)), self._shapes)
        targets = self._loss_inputs(EVALUATE, arrays, labels, parts)
        tensors = [x.numpy() for x in (*arrays, *targets)]
        losses, shares = [], []
        for part in zip(*(np.split(x, parts) if parts > 1 else [x] for x in tensors), strict=True):
            own = list(map(IArray, part))
            losses.append(self._run(EVALUATE, own[: len(arrays)], own[len(arrays) :]))
            is_classes = loss.name == CROSS_ENTROPY
            shares.append((part[len(arrays)] != loss.ignore_index).sum() if is_classes else 1)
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

        With `checkpoint`, the state is saved there every so many batches, at the end and on Ctrl-C.
        If that file exists the run resumes from it, passing over the batches that it had seen.
        """
        step = self._step_if_usable
        return fitting.fit(
            self._variables, step, batches, epochs, checkpoint, checkpoint_every, progress
        )

    @reporting_host_faults
    def save_checkpoint(self, path: StrPath) -> None:
        """Weights, optimizer state and step count, written atomically by the first process."""
        self._variables.save(path)

    @reporting_host_faults
    def load_checkpoint(self, path: StrPath, *, missing_ok: bool = False) -> bool:
        """Every process must call this; the first reads the file. Returns whether there was one."""
        return self._variables.load(path, missing_ok)

    def write_back(self, layer: Any = None) -> None:
        """Copy the trained weights into a live layer or module: by default, the source.

        A torch optimizer is given its moments and steps, so that it can go on or be saved.
        """
        self._source.write_back(self.weights, layer)
        self._module_changes.accept_values()
        if isinstance(groups := self._recipe.optimizer, TorchGroups):
            groups.write_state(self._variables.checkpoint())

    @reporting_host_faults
    def export_onnx(self, path: StrPath) -> None:
        """Write the source model with its trained weights, as standard ONNX."""
        export_onnx(self._as_source(None, None).graph({}), path)

    @reporting_host_faults
    def export_training_onnx(self, path: StrPath) -> None:
        """Write the lowered graph, ending in "loss", for a stock `popart.TrainingSession`."""
        weights = {weight_variable(name): data for name, data in self.weights.items()}
        weights |= {
            buffer_variable(name): weights[weight_variable(name)] for name in self._source.state
        }
        export_onnx(popart_model(self._current().device_segments[0], weights), path)

    def report(self) -> Report:
        """Estimated memory and speed of a training step on the target."""
        return self._current().report

    def close(self) -> None:
        """Release the IPUs. The weights can still be read and saved."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise NotCopyable(
            "A Trainer cannot be pickled or copied, since it holds a device. Use save_checkpoint, "
            "and load_checkpoint in a new Trainer."
        )

    def _as_source(self, example_inputs: Any, input_shapes: Any) -> Source:
        return WithWeights(self._source.with_examples(example_inputs, input_shapes), self.weights)

    @property
    def _runner(self) -> Runner:
        return self._variables.runner

    def _runner_of(self, entry: str) -> Runner:
        return self._runner if entry == TRAIN else self._variables.evaluator

    def _current(self) -> Variant:
        if self._shapes is None:
            raise OptionError("The inputs have free dimensions. Give input_shapes, or take a step.")
        return self._variant(TRAIN, self._shapes)

    def _variant(self, entry: str, shapes: Shapes) -> Variant:
        if any(0 in shape for shape in shapes):
            raise InputError(f"An input is empty: the shapes are {shapes}.")
        variant = self._runner_of(entry).variant(entry, shapes)
        if (gradients := variant.device_segments[0].gradients) and not self._has_reported_idle:
            self._has_reported_idle = True
            unused = [name for name, p in self._source.parameters.items() if p.kind == "unused"]
            if idle := [
                n for n in (*self._selection.weights, *unused) if n not in gradients.by_weight
            ]:
                _log.warning(
                    "%d weights get no gradient from the loss, and stay as they are: %s",
                    len(idle),
                    ", ".join(idle[:8]),
                )
        return variant

    def _loss_inputs(
        self, entry: str, arrays: Sequence[IArray], labels: Any, parts: int = 1
    ) -> list[IArray]:
        """`parts` is the number of steps that the arrays are for."""
        if self._runner.is_closed:
            raise DeviceError("The trainer is closed.")
        batching, call = self._runner.entries[entry].batching, tuple(map(IArray.shape, arrays))
        if parts > 1:
            batching = replace(batching, micro_batches=parts)
        variant = self._variant(entry, batching.shapes_for(call))
        return loss_inputs(labels, self._recipe.loss, variant, batching, call)

    def _run(self, entry: str, arrays: Sequence[IArray], targets: Sequence[IArray]) -> float:
        batching = self._runner.entries[entry].batching
        call = tuple(map(IArray.shape, arrays))
        shapes = batching.shapes_for(call)
        if entry == EVALUATE:
            self._variables.update_evaluator()
        step = self._runner_of(entry).step(entry, shapes)
        if entry == TRAIN:
            self._shapes = shapes
        losses, *shown = step([*batching.padded(arrays), *targets])
        if entry == TRAIN:
            if shown:
                self._kept.take(shown, self._runner.variant(TRAIN, shapes), batching, call)
            self._scheduling.advance(self._request.options.batches_per_step)
        return float(losses.mean())

    def _step_if_usable(self, batch: Any) -> float | None:
        inputs, labels = split_batch(batch, self._recipe.loss)
        return self.step(inputs, labels) if processes().all(self._is_usable(inputs)) else None

    def _is_usable(self, inputs: Any) -> bool:
        """An epoch's last batch is often short, and the model may have no shape for it."""
        batching = self._runner.entries[TRAIN].batching
        call = tuple(
            map(IArray.shape, model_inputs(batching.inputs, self._source.convention, inputs))
        )
        try:
            if any(0 in shape for shape in batching.shapes_for(call)):
                raise InputError(f"An input is empty: the shapes are {call}.")
        except InputError:
            if not (self.steps and self._shapes and batching.is_short(call, self._shapes)):
                raise
            _log.warning("Skipped a short batch of %d rows, which fits no shape.", call[0][0])
            return False
        return True

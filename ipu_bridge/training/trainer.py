"""`Trainer`: the public face of training."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
import onnx_ir as ir
from tqdm import tqdm

from ipu_bridge.autodiff.losses import CROSS_ENTROPY, LOSSES, Loss
from ipu_bridge.autodiff.optimizers import Optimizer
from ipu_bridge.autodiff.recipe import Recipe
from ipu_bridge.base.checks import count, flag, names, number, one_of, whole
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.base.options import DEFAULT_TIMEOUT, Options, options_for, with_option_keywords
from ipu_bridge.base.tensors import IArray
from ipu_bridge.compiler.building import recorded
from ipu_bridge.compiler.request import make_request
from ipu_bridge.compiler.training import build_training, training_entries
from ipu_bridge.errors import (
    DeviceError,
    InputError,
    NotCopyable,
    OptionError,
    reporting_host_faults,
)
from ipu_bridge.executable.constants import ConstantPool
from ipu_bridge.executable.executable import (
    EVALUATE,
    SEED,
    STEPS,
    TRAIN,
    Executable,
    Variant,
    weight_variable,
)
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.executable.popart_model import popart_model
from ipu_bridge.frontends.derived import WithWeights
from ipu_bridge.frontends.reading import open_source
from ipu_bridge.frontends.source import Provider, Source
from ipu_bridge.interface.signature import Shapes
from ipu_bridge.lowering.specialize import chosen_outputs
from ipu_bridge.planner.report import Report
from ipu_bridge.runtime import devices
from ipu_bridge.runtime.popart import instances, sdk
from ipu_bridge.runtime.processes import processes
from ipu_bridge.runtime.runner import Runner
from ipu_bridge.training import checkpoint as checkpoints
from ipu_bridge.training.batches import loss_inputs, model_inputs, split_batch
from ipu_bridge.training.checkpoint import Checkpoint
from ipu_bridge.training.selection import select

_HALF_LOSS_SCALE = 256.0
_END = object()
_log = logging.getLogger("ipu_bridge")
_Rows = TypeVar("_Rows", bound=Sequence[Any] | Array)


class Trainer(Provider):
    """Trains a copy of a model's weights. `ipu_bridge.compile(trainer)` gives the trained model."""

    @with_option_keywords(
        without=("tolerance", "batches_per_step", "batch_size", "state", "host_fallback")
    )
    @reporting_host_faults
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
        device: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        cache_dir: StrPath | None = None,
        dump: StrPath | None = None,
        **options: Any,
    ) -> None:
        """The arguments that are not described here are those of `compile`.

        Args:
            source: an ONNX or Paddle model, as for `compile`, or a `paddle.nn.Layer`.
            loss: "cross_entropy" (of logits), "mse", "l1", "binary_cross_entropy" or
                "binary_cross_entropy_with_logits", on the first output; "output", if that is the
                loss already; or the name of a tensor of the model that is.
            optimizer: an `SGD`, `Adam` or `AdamW`.
            ignore_index: the label that "cross_entropy" leaves out.
            frozen: names, or patterns with *, of weights and statistics that stay as they are.
            gradient_accumulation: micro-batches that one step takes, joined along axis 0.
            loss_scale: keeps small gradients from vanishing; by default 256 in half precision.
            recompute: on an IPU, trade time for memory by computing activations twice.
            seed: of Dropout.
        """
        checked = options_for(Trainer.__init__, options)
        one_of("precision", checked.precision, ("fp32", "fp16"))
        if not isinstance(optimizer, Optimizer) or not isinstance(loss, str):
            raise OptionError(
                f"optimizer must be our SGD, Adam or AdamW, and loss a name such as {LOSSES}."
            )
        self.device = devices.choose(device, timeout, cache_dir)
        if launch := sdk.poprun():
            checked = replace(checked, replicas=launch.local_replicas)
        self._source = open_source(source, example_inputs, input_shapes, checked.outputs, True)
        if self._source.state:
            raise OptionError("The model has variables of its own. Train its source instead.")
        graph = self._source.graph({}, training=True).graph
        checked = _ending_at_loss(checked, loss, graph)
        if loss_scale is None:
            loss_scale = _default_loss_scale(checked, graph)
        self._recipe = Recipe(
            Loss(loss, whole("ignore_index", ignore_index, -(2**31), 2**31 - 1)),
            optimizer,
            count("gradient_accumulation", gradient_accumulation),
            number("loss_scale", loss_scale, 2**-24, 2**24),
            flag("recompute", recompute),
        )
        self._request = make_request(
            self._source, checked, input_shapes, example_inputs, constant_inputs, dump=dump
        )
        first_output = chosen_outputs(graph, checked.outputs)[0]
        self._selection = select(
            self._source.parameters, graph, first_output, names("frozen", frozen), optimizer
        )
        self._has_reported_idle = False
        self._batches_seen: int = 0  # by the `fit` that is under way
        self._shapes = self._request.batching.known_shapes()  # those of the latest step
        seed = whole("seed", seed, 0, 2**64)
        self._begin(processes().from_first(lambda: self._selection.start(seed)))
        processes().offer(None)  # or a trainer that was dropped unclosed would keep its IPUs
        if self._shapes is not None:
            self._variant(TRAIN, self._shapes)
        if self.device.kind == "offline":
            if self._shapes is None:
                raise OptionError('device="offline" needs the shapes. Give input_shapes.')
            for entry in (TRAIN, EVALUATE):
                self._runner.step(entry, self._shapes)
        self.device.announce()

    @property
    def steps(self) -> int:
        """The updates so far."""
        return int(self._runner.session.read([STEPS])[STEPS])

    @property
    @reporting_host_faults
    def weights(self) -> dict[str, Array]:
        """Copies of the trained weights and BatchNorm statistics, by the source's names."""
        held = self._runner.session.read(list(map(weight_variable, self._tensors)))
        return {name: held[weight_variable(name)].copy() for name in self._tensors}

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
        """Update the weights once, and return the mean loss before that.

        `inputs` is a tensor, a tuple in the model's order, or a dict by name.
        """
        arrays = model_inputs(
            self._runner.entries[TRAIN].batching.inputs, self._source.convention, inputs
        )
        return self._run(TRAIN, arrays, self._loss_inputs(TRAIN, arrays, labels))

    @reporting_host_faults
    def evaluate(self, inputs: Any, labels: Any = None) -> float:
        """The mean loss in inference mode, on this process's data. Nothing changes."""
        loss, batching = self._recipe.loss, self._runner.entries[EVALUATE].batching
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
        self._batches_seen = done = self._batches_seen if resumed else 0
        losses = []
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
                self._batches_seen += 1
                bar.update()
                if checkpoint is not None and self._batches_seen % checkpoint_every == 0:
                    self.save_checkpoint(checkpoint)
        if done and self._batches_seen == done:
            _log.warning("Nothing was trained: %s has seen %d batches already.", checkpoint, done)
        if checkpoint is not None:
            self.save_checkpoint(checkpoint)
        elif self.world_size > 1:
            self._checkpoint()  # so that one process can then read the weights without the others
        return losses

    @reporting_host_faults
    def save_checkpoint(self, path: StrPath) -> None:
        """Weights, optimizer state and step count, written atomically by the first process."""
        state = self._checkpoint()  # in every process, since all take part in the transfer
        if self.rank == 0:
            checkpoints.save(state, path)

    @reporting_host_faults
    def load_checkpoint(self, path: StrPath, *, missing_ok: bool = False) -> bool:
        """Every process must call this; the first reads the file. Returns whether there was one."""

        def read() -> Checkpoint | None:
            if missing_ok and not as_path(path).exists():
                return None
            return self._selection.check(checkpoints.load(path), path)

        if (found := processes().from_first(read)) is None:
            return False
        if found.tensors.keys() == self._tensors.keys():
            self._restore(found)
        else:  # other tensors are trained, which needs other graphs
            self._runner.close()
            self._begin(found)
        return True

    def write_back(self, layer: Any = None) -> None:
        """Copy the trained weights into the Paddle layer: by default, the source."""
        self._source.write_back(self.weights, layer)

    @reporting_host_faults
    def export_onnx(self, path: StrPath) -> None:
        """Write the source model with its trained weights, as standard ONNX."""
        export_onnx(self._as_source(None, None).graph({}), path)

    @reporting_host_faults
    def export_training_onnx(self, path: StrPath) -> None:
        """Write the lowered graph, ending in "loss", for a stock `popart.TrainingSession`."""
        weights = {weight_variable(name): data for name, data in self.weights.items()}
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

    def _begin(self, start: Checkpoint) -> None:
        """Make the runner whose variables are the tensors of `start`."""
        request, recipe = self._request, self._recipe
        self._tensors = {name: len(tensors) for name, tensors in start.tensors.items()}
        build = functools.partial(
            build_training, self._source, request, recipe, frozenset(self._tensors), ConstantPool()
        )
        executable = Executable(training_entries(request, recipe), recorded(request))
        self._runner = self._evaluator = Runner(executable, self.device, build)
        # Under poprun the IPUs run nothing unless all processes do, but each evaluates by itself.
        if self.device.kind != "simulator" and instances.are_several():
            self._evaluator = Runner(executable, devices.SIMULATOR, build)
        self._restore(start)

    def _restore(self, checkpoint: Checkpoint) -> None:
        variables = {STEPS: np.array(checkpoint.steps), SEED: np.array(checkpoint.seed)}
        for name, tensors in checkpoint.tensors.items():
            variables.update((weight_variable(name, i), x) for i, x in enumerate(tensors))
        self._runner.session.write(variables)
        self._batches_seen = checkpoint.batches_seen

    def _checkpoint(self) -> Checkpoint:
        keys = {
            n: [weight_variable(n, i) for i in range(size)] for n, size in self._tensors.items()
        }
        held = self._runner.session.read([*itertools.chain(*keys.values()), SEED, STEPS])
        tensors = {name: tuple(held[key] for key in own) for name, own in keys.items()}
        kind = self._recipe.optimizer.kind
        return Checkpoint(kind, int(held[SEED]), int(held[STEPS]), self._batches_seen, tensors)

    def _runner_of(self, entry: str) -> Runner:
        return self._runner if entry == TRAIN else self._evaluator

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
        shapes = batching.shapes_for(tuple(map(IArray.shape, arrays)))
        if (runner := self._runner_of(entry)) is not self._runner:
            runner.session.write(self._runner.session.read([*map(weight_variable, self._tensors)]))
        step = runner.step(entry, shapes)
        if entry == TRAIN:
            self._shapes = shapes
        (loss,) = step([*batching.padded(arrays), *targets])
        return float(loss)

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


def _ending_at_loss(options: Options, loss: str, graph: ir.Graph) -> Options:
    if loss not in LOSSES and loss in {value.name for node in graph for value in node.outputs}:
        return replace(options, outputs=(loss,))
    if loss not in (*LOSSES, "output"):
        raise OptionError(
            f"loss must be one of {(*LOSSES, 'output')}, or a tensor's name; got {loss!r}."
        )
    return options


def _default_loss_scale(options: Options, graph: ir.Graph) -> float:
    has_halves = any(value.dtype == ir.DataType.FLOAT16 for value in graph.initializers.values())
    return _HALF_LOSS_SCALE if options.precision == "fp16" or has_halves else 1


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

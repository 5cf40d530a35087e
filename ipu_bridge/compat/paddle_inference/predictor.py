"""`Predictor`: a compiled model with handles of its own."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ipu_bridge.api.compiling import compile
from ipu_bridge.api.model import Model
from ipu_bridge.base.checks import count
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import from_numpy_like
from ipu_bridge.compat.missing import Adapter
from ipu_bridge.compat.paddle_inference.config import Config
from ipu_bridge.compat.paddle_inference.handles import Tensor
from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.interface.arguments import in_order
from ipu_bridge.interface.signature import Shapes

_RESIZED_MODELS_KEPT = 8
# With any of these, the user has said which shapes a call may have.
_SHAPE_OPTIONS = ("batch_size", "buckets", "example_inputs", "input_shapes", "state")


class Predictor(Adapter):
    """`model` is what `ipu_bridge.compile` returned. Each thread needs its own `clone`."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise OptionError("Make the Config with ipu_bridge.compat.paddle_inference too.")
        source, options = config._source(), config._options()
        self.model = compile(source, **options)
        self._is_stateful = bool(options.get("state"))
        has_steps = options.get("batches_per_step", 1) * options.get("replicas", 1) > 1
        self._may_resize = not has_steps and not any(map(options.get, _SHAPE_OPTIONS))
        names = [spec.name for spec in self.model.signature.inputs]

        @functools.lru_cache(_RESIZED_MODELS_KEPT)
        def resized(shapes: Shapes) -> Model:
            given: dict[str, Any] = {"input_shapes": dict(zip(names, shapes, strict=True))}
            return compile(source, **options | given)

        self._resized = resized
        self._make_handles()

    def _make_handles(self) -> None:
        self._inputs = {spec.name: Tensor(spec) for spec in self.model.signature.inputs}
        self._outputs = {spec.name: Tensor(spec) for spec in self.model.signature.outputs}

    def get_input_names(self) -> list[str]:
        return list(self._inputs)

    def get_output_names(self) -> list[str]:
        return list(self._outputs)

    def get_input_handle(self, name: str) -> Tensor:
        return _handle(self._inputs, "input", name)

    def get_output_handle(self, name: str) -> Tensor:
        return _handle(self._outputs, "output", name)

    def run(self, inputs: Sequence[Any] | None = None) -> list[Any] | None:
        """Run on the handles, or on a list of tensors, which gives a list of the same kind."""
        if inputs is not None:
            tensors = in_order(self.model.signature.inputs, inputs)
            for handle, tensor in zip(self._inputs.values(), tensors, strict=True):
                handle.share_external_data(tensor)
        feeds = {name: handle._contents() for name, handle in self._inputs.items()}
        results = self._model_for(feeds).run(feeds)
        for name, result in results.items():
            self._outputs[name]._hold(result)
        if inputs is None:
            return None
        arrays = list(results.values())
        return list(map(from_numpy_like(tensors[0]), arrays)) if tensors else arrays

    def clone(self) -> Predictor:
        """Another predictor with its own handles, which shares the compiled model."""
        if self._is_stateful:
            raise OptionError("A clone would share the state. Create another predictor instead.")
        other = copy.copy(self)
        other._make_handles()
        return other

    def clear_intermediate_tensor(self) -> None:
        """None is kept between runs, so there is nothing to clear."""

    def try_shrink_memory(self) -> int:
        """The bytes that were freed. A compiled model's memory is fixed, so there are none."""
        return 0

    def _model_for(self, feeds: Mapping[str, Array]) -> Model:
        """Paddle's predictor takes sizes other than those that the file declares."""
        specs = self.model.signature.inputs
        if self._may_resize and any(spec.mismatch(feeds[spec.name].shape) for spec in specs):
            return self._resized(tuple(feeds[spec.name].shape for spec in specs))
        return self.model


class PredictorPool(Adapter):
    def __init__(self, config: Config, size: int = 1) -> None:
        first = Predictor(config)
        self._predictors = [first, *(first.clone() for _ in range(count("size", size) - 1))]

    def retrieve(self, index: int) -> Predictor:
        if not 0 <= index < len(self._predictors):
            raise OptionError(f"The pool has {len(self._predictors)} predictors; got {index}.")
        return self._predictors[index]

    retrive = retrieve  # Paddle 2's spelling


def create_predictor(config: Config) -> Predictor:
    return Predictor(config)


def _handle(handles: Mapping[str, Tensor], role: str, name: str) -> Tensor:
    if name not in handles:
        raise InputError(f"Unknown {role} {name!r}. The model's {role}s are {list(handles)}.")
    return handles[name]

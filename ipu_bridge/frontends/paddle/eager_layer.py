"""Run a live `paddle.nn.Layer` in dynamic mode."""

from __future__ import annotations

import contextlib
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import from_numpy_like
from ipu_bridge.errors import CompileError, Error, Problem
from ipu_bridge.frontends.causes import cause_of
from ipu_bridge.frontends.eager import CHECK_THE_INPUTS, FAILS, Eager


class EagerLayer(Eager):
    """The sublayers `in_eval_mode` do not train, even if the layer is `training`."""

    kind = "layer"

    def __init__(
        self, layer: Any, training: bool = False, in_eval_mode: Sequence[Any] = ()
    ) -> None:
        super().__init__(layer)
        self.training, self.in_eval_mode = training, in_eval_mode

    def parts(self) -> list[tuple[str, Any]]:
        return list(self.model.named_sublayers(include_self=True))

    def tensor(self, array: Array) -> Any:
        return from_numpy_like(paddle.zeros([]))(array)

    def flattened(self, results: Any) -> list[Any]:
        return [item for item in paddle.utils.flatten(results) if isinstance(item, paddle.Tensor)]

    def _keys_in_order(self, results: Mapping[Any, Any]) -> list[Any]:
        return sorted(results)

    def _version(self, tensor: Any) -> int | None:
        # A recurrent layer's dropout state has no memory.
        has_data = isinstance(tensor, paddle.Tensor) and tensor._is_initialized()
        return tensor.inplace_version if has_data and tensor.is_dense() else None

    def _overwrite(self, tensor: Any, data: Array) -> None:
        with paddle.no_grad():
            paddle.assign(self.tensor(data), tensor)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with (
            borrowed(self.model, self.training, self.in_eval_mode),
            blamed(self.label, FAILS, CHECK_THE_INPUTS),
            paddle.enable_grad() if self.training else contextlib.nullcontext(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield


def static_methods(layer: Any) -> list[str]:
    """The names of the methods that `to_static` has decorated or wrapped."""
    attributes: dict[str, Any] = {}
    for holder in (*reversed(type(layer).__mro__), layer):
        attributes.update(vars(holder))
    return [name for name, value in attributes.items() if isinstance(value, StaticFunction)]


def plain_method(layer: Any, name: str) -> Any:
    """A method as it was before `to_static`."""
    found = inspect.getattr_static(layer, name)
    if not isinstance(found, StaticFunction):
        return getattr(layer, name)
    function = found.dygraph_function
    is_method = name == "forward" or name not in vars(layer)
    return function.__get__(layer) if is_method and not inspect.ismethod(function) else function


def held_in_eval_mode(layer: Any) -> list[Any]:
    """The sublayers that the user switched off within a layer that trains."""
    return [part for part in layer.sublayers() if layer.training and not part.training]


@contextlib.contextmanager
def borrowed(layer: Any, training: bool, in_eval_mode: Sequence[Any]) -> Iterator[None]:
    """Put the layer in a mode, with plain `forward`s. Afterwards every attribute is as it was."""
    saved = [(part, dict(vars(part))) for part in layer.sublayers(include_self=True)]
    try:
        for part, _ in saved:
            # After to_static, a method is tied to the shapes that it was given then.
            for name in static_methods(part):
                vars(part)[name] = plain_method(part, name)
        (layer.train if training else layer.eval)()
        for part in in_eval_mode:
            part.training = False
        yield
    finally:
        for part, attributes in saved:
            vars(part).clear()
            vars(part).update(attributes)
        (layer.train if layer.training else layer.eval)()  # these also set a global mode
        for part, attributes in saved:
            part.training = attributes["training"]


@contextlib.contextmanager
def blamed(label: str, cause: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the user's own code runs here
        if re.search(r"kernel with key \(CPU.*float16\)", str(error)):
            way_out = (
                "Paddle cannot run it in half precision on a CPU, so the capture cannot be "
                'checked. Compile layer.to(dtype="float32") with precision="fp16".'
            )
        raise CompileError(
            [Problem(label, "layer", f"{cause} ({cause_of(error)})", way_out)]
        ) from error

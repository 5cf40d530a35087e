"""A live `torch.nn.Module` as a source, captured with torch's own ONNX exporter."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import from_numpy_like, to_iarray
from ipu_bridge.errors import CompileError, OptionError, Problem
from ipu_bridge.frontends.live import LiveSource, last_line, split_arguments
from ipu_bridge.frontends.onnx import reader


class ModuleSource(LiveSource):
    def _capture(self, examples: Mapping[str, Array], training: bool) -> ir.Model:
        args, kwargs = self._as_arguments(examples)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            with self._in_eval_mode("torch.onnx.export cannot export it"):
                torch.onnx.export(
                    self.model,
                    tuple(args),
                    path,
                    kwargs=kwargs,
                    input_names=list(examples),
                    dynamo=True,
                    verbose=False,
                )
            return reader.from_file(path)

    def _run_eagerly(self, examples: Mapping[str, Array]) -> list[Array]:
        args, kwargs = self._as_arguments(examples)
        # A forward may write to its buffers, so it gets copies.
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        with self._in_eval_mode("its forward fails on the example inputs"), torch.no_grad():
            results = torch.func.functional_call(self.model, buffers, tuple(args), kwargs)
        tensors = (leaf for leaf in _pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor))
        return [to_iarray(tensor).numpy() for tensor in tensors]

    def write_back(self, weights: Mapping[str, Array], target: Any) -> None:
        raise OptionError("A torch module is not trained here, so it has no weights to write back.")

    def _as_arguments(self, examples: Mapping[str, Array]) -> tuple[list[Any], dict[str, Any]]:
        to_torch = from_numpy_like(torch.zeros(()))
        tensors = {name: to_torch(np.array(x)) for name, x in examples.items()}
        return split_arguments(self.model.forward, tensors)

    @contextlib.contextmanager
    def _in_eval_mode(self, failure: str) -> Iterator[None]:
        """Run the user's code, and report what it raises. Afterwards each mode is as it was."""
        modes = [(part, part.training) for part in self.model.modules()]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.model.eval()
                yield
        except Exception as error:
            cause = f"{failure} ({last_line(error)})"
            way_out = "The exporter needs the `torch` extra, and a forward that torch.export takes."
            problem = Problem(type(self.model).__name__, "module", cause, way_out)
            raise CompileError([problem]) from error
        finally:
            for part, training in modes:
                part.training = training
